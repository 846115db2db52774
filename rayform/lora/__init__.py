"""The names that scripts import from `vllm.lora`."""
