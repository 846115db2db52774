model: HuggingFaceTB/SmolLM2-135M-Instruct
input: loans.jsonl
output: out
shard_rows: 2
system: Record the loan as JSON.
prompt: "Loan {id}: {text}"
engine:
  dtype: float32
  max_model_len: 512
sampling_params:
  n: 2
  temperature: 0.5
  max_tokens: 200
  logprobs: 1
  structured_outputs:
    json:
      type: object
      properties:
        loan: {type: integer}
        action: {enum: [borrowed, returned]}
        late: {type: boolean}
        deposit: {type: [number, "null"]}
        due: {type: string, format: date}
        tools:
          type: array
          items:
            type: object
            properties: {name: {type: string}, count: {type: integer, minimum: 1, maximum: 9}}
            required: [name, count]
        shelves: {type: object, additionalProperties: {type: integer}}
        note: {anyOf: [{type: string}, {type: integer}]}
      required: [loan, action, late, deposit, due, tools]
