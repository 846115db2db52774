"""Loads images from cells, arguments and conversations as encoded bytes, from allowed folders and hosts only.

May import: jobs.documents.parsing, jobs.files, actors.engine.images.decoding, params.
Never imports: ray, torch.
"""
