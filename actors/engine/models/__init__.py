"""Model loading and the forward pass: checkpoints, the table of model families, layer caches and the loader.

May import: actors.engine.models.formats, actors.engine.models.layers, actors.engine.models.lora,
actors.engine.scheduling.cache_kinds, kernels, params.
Never imports: ray.
"""
