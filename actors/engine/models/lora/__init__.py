"""LoRA adapters: reading one, merging it into a model, and the slots from which several serve one batch.

May import: actors.engine.models, actors.engine.scheduling, kernels, params.
Never imports: ray.
"""
