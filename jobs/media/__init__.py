"""Where images come from: cells, arguments and conversations, read into encoded bytes under the rules of access.

May import: jobs.documents.parsing, jobs.files, actors.engine.images.decoding, params.
Never imports: ray, torch.
"""
