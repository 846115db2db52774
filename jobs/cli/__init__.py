"""The `rayform` command: its flags, `run`, `submit`, `check` and `report`, and what they print.

May import: jobs.execution, jobs.inputs.options, jobs.report, jobs.spec, jobs.storage,
actors.engine.models.checkpoint, actors.engine.requests, actors.engine.execution.estimate,
actors.engine.images.processor, actors.engine.scheduling.cache_kinds, actors.grammar, params.
Never imports: torch.
"""
