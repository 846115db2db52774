"""The fused layers that the families are made of. Each reads its own rank's part of its weights.

May import: params.errors, actors.engine.models, actors.engine.scheduling.cache_kinds, kernels.
Never imports: ray.
"""
