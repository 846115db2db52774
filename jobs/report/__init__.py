"""Reports: evaluates an output, or compares two, in bounded memory, and renders the results as text or HTML.

May import: jobs.documents.parsing, jobs.media, jobs.store, jobs.sources, jobs.steps, jobs.student, jobs.files,
actors.engine.images.decoding, actors.grammar.source.spellings, params.
Never imports: ray, torch, transformers.
"""
