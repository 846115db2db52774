"""OpenAI's batch files: reading their requests, writing their results, and the journal from which a run resumes.

May import: jobs.sources, jobs.media, jobs.steps, jobs.files, jobs.store.migrations, cluster, actors.worker,
actors.engine.models.checkpoint, actors.engine.models.identity, actors.engine.models.lora.files,
actors.grammar.vocabulary, params.
Never imports: torch.
"""
