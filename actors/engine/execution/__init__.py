"""Running a step on a device: the model runner, CUDA graphs, memory, and the ranks of one replica.

May import: actors.engine.images, actors.engine.models, actors.engine.scheduling, kernels.*, params.
Never imports: ray.
"""
