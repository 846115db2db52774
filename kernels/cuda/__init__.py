"""The kernels for NVIDIA GPUs, in Triton, and the self-check that they pass before they are used.

May import: kernels.
Never imports: ray, transformers.
"""
