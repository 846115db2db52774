"""What a model is: its checkpoint, its layers, and the loading of its weights.

May import: kernels, params.
Never imports: ray.
"""
