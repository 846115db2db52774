"""The sampling engine: scheduler, KV cache, model and sampler. It needs no Ray."""
