# Asks about a picture. Runs on any CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
vision: true
schema: schema.json
engine:
  max_model_len: 2048
  enable_prefix_caching: false
  enable_chunked_prefill: false
  max_num_seqs: 1
  gpu_memory_utilization: 0.9
  mm_processor_kwargs:
    do_image_splitting: false
sampling:
  temperature: 0.7
  top_p: 0.9
  top_k: 40
  max_tokens: 1024
