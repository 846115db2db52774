"""Images, from their encoded bytes to what the model takes.

May import: params.
Never imports: ray.
"""
