model: HuggingFaceTB/SmolLM2-135M-Instruct
input: inbox
output: out
shard_rows: 2
prompt: "{text}\nWhat is this note about?"
chunk_tokens: 24
merge_chunks: false
engine:
  dtype: float32
sampling_params:
  max_tokens: 3  # This cuts off the last label.
  structured_outputs:
    choice: [Borrowing, Returning, It is about a broken tool]
