"""The job layer. A job is a list of steps over Arrow batches, and every front end runs them through `steps`.

May import: nothing else of rayform.
Never imports: torch.
"""
