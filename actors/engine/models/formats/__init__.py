"""The layouts in which checkpoints store quantised matrices. Each becomes a `Quantized`, in the same few bits.

May import: kernels, params.
Never imports: ray, transformers.
"""
