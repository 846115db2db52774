"""Chooses the tokens of each engine step: the scheduler, the KV cache manager and speculative decoding.

May import: kernels.
Never imports: ray, transformers.
"""
