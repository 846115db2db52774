"""Images, from their encoded bytes to what the model takes.

May import: actors.engine.models.*, actors.engine.scheduling.images, kernels, params.
Never imports: ray.
"""
