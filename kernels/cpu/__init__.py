"""The kernels for CPUs, which numba compiles for the host.

May import: kernels.
Never imports: ray, transformers.
"""
