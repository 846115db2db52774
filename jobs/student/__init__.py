"""A student: a small classifier that learns a model's labels, and the test that bounds how often it differs.

May import: nothing else of rayform.
Never imports: ray, torch.
"""
