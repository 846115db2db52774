"""Reports: the figures of an output or of two side by side, gathered in bounded memory, and the page that shows them.

May import: jobs.documents.parsing, jobs.media, jobs.store, jobs.sources, jobs.steps, jobs.student, jobs.files,
actors.engine.images.decoding, actors.grammar.source.spellings, params.
Never imports: ray, torch, transformers.
"""
