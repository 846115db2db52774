"""Tasks and the steps that they become: from a batch of rows to requests, and from their outputs to typed columns.

May import: jobs.documents, jobs.files, jobs.media, jobs.sources, jobs.student, actors.engine.sampling.labels,
actors.engine.pooling.recipe, actors.engine.models.checkpoint, actors.engine.models.thinking,
actors.engine.requests.tokenization, actors.grammar.*, params.
Never imports: ray, torch.
"""
