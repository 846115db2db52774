# python examples/receipts/draw.py && rayform run examples/receipts/job.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
input: ../../out/scans
output: ../../out/receipts
prompt: What is the name of the shop, and what is the total? Answer in JSON.
engine:
  max_model_len: 1024
  mm_processor_kwargs:
    do_image_splitting: false # One tile of 64 tokens is enough for large print.
sampling_params:
  temperature: 0
  max_tokens: 48
  structured_outputs:
    json:
      type: object
      properties:
        shop: {type: string, maxLength: 30}
        total: {type: number}
      required: [shop, total]
