"""What users call: `LLM` and `BatchJob`.

May import: jobs.execution, jobs.media, jobs.outputs, jobs.spec, cluster, cluster.runtime.connection,
actors.engine.models.checkpoint, actors.engine.models.lora.files, params.
Never imports: torch.
"""
