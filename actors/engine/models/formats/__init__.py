"""The formats of quantized checkpoints. Each is read into a `Quantized` matrix, without expanding its bits.

May import: kernels, params.
Never imports: ray, transformers.
"""
