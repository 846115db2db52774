"""Models that turn a text into one vector: embedding models, classifiers and cross-encoders.

May import: actors.engine.execution, actors.engine.models.*, actors.engine.scheduling.cache_kinds, actors.grammar,
kernels, params.
Never imports: ray.
"""
