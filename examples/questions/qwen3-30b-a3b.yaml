# Needs four GPUs on one node.
model: Qwen/Qwen3-30B-A3B
schema: schema.json
engine:
  tensor_parallel_size: 4
  dtype: bfloat16
  max_model_len: 16384
  gpu_memory_utilization: 0.9
  reasoning_parser: qwen3
sampling:
  temperature: 0.7
  top_p: 0.9
  top_k: 40
  max_tokens: 4096
  thinking_token_budget: 3000
