# Runs on any CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
schema: schema.json
engine:
  max_model_len: 2048
sampling:
  temperature: 0.7
  top_p: 0.9
  top_k: 40
  max_tokens: 1024
