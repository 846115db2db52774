# rayform run examples/orders/job.yaml && rayform report out/orders --gold-column gold
# A model wrote the messages and their gold values. Each field of order.json is a quote, so none can be made up.
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: messages.jsonl
output: ../../out/orders
system: |-
  Copy the order's details from the message as JSON.

  Message: My garden hose, order 10482, never came to Bristol. I paid £25.
  JSON: {"product": "garden hose", "order": "10482", "city": "Bristol", "price": "£25"}

  Message: I paid $90 for a toaster oven and it arrived in Boston with a dent. The order is 55731.
  JSON: {"product": "toaster oven", "order": "55731", "city": "Boston", "price": "$90"}

  Message: Please send order 20916 to my office in Milan. It is the backpack for €48.
  JSON: {"product": "backpack", "order": "20916", "city": "Milan", "price": "€48"}
prompt: "Message: {text}"
sampling_params:
  temperature: 0
  max_tokens: 64
  structured_outputs:
    json: order.json
