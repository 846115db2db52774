"""Kernels for CPUs: numba compiles them for the host's vector instructions, once, and caches them on disk."""
