"""LoRA adapters: reading them, merging one into a model, and serving several in one batch from slots.

May import: actors.engine.models, actors.engine.scheduling, kernels, params.
Never imports: ray.
"""
