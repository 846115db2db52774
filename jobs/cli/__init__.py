"""The `rayform` command: its flags, `run`, `submit`, `check`, `report`, `export` and `run-batch`, and what they print.

May import: jobs.batch_api, jobs.runner, jobs.sources, jobs.store, jobs.report, jobs.export, jobs.steps,
jobs.files, actors.engine.models.checkpoint, actors.engine.requests, actors.engine.execution.estimate,
actors.engine.pooling,
actors.engine.images.processor, actors.engine.scheduling.cache_kinds, actors.grammar, params.
Never imports: torch.
"""
