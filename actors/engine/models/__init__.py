"""What a model is: its checkpoint, the table of families, its caches, and the one loader.

May import: actors.engine.models.formats, actors.engine.models.layers, actors.engine.models.lora,
actors.engine.scheduling.cache_kinds, kernels, params.
Never imports: ray.
"""
