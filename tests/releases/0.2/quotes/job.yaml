model: HuggingFaceTB/SmolLM2-135M-Instruct
input: inbox
output: out
shard_rows: 2
prompt: "Loan {id}: {text}"
source_column: text
chunk_tokens: 24
engine:
  dtype: float32
sampling_params:
  max_tokens: 200
  structured_outputs:
    json:
      type: object
      properties:
        borrower: {anyOf: [{type: string, x-quote: true}, {type: "null"}]}
        tools: {type: array, items: {type: string, x-quote: true}}
      required: [borrower, tools]
