"""The Python API: `LLM`, `BatchJob`, and the same steps over data frames and Ray datasets.

May import: jobs.files, jobs.media, jobs.report, jobs.runner, jobs.sources, jobs.steps, jobs.store, cluster,
cluster.runtime.connection, actors.engine.models.checkpoint, actors.engine.models.lora.files,
actors.engine.pooling.recipe, actors.grammar.compiler, params.
Never imports: torch.
"""
