"""Which tokens run next: the scheduler, the blocks of the cache, and speculation.

May import: kernels.
Never imports: ray, transformers.
"""
