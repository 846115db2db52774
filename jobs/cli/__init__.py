"""The `rayform` command: its flags, `run`, `submit` and `check`, and what they print.

May import: jobs.execution, jobs.inputs.options, jobs.spec, jobs.storage, actors.engine.models.checkpoint,
actors.engine.requests, actors.engine.execution.estimate, actors.engine.images.processor,
actors.engine.scheduling.cache_kinds, actors.grammar, params.
Never imports: torch.
"""
