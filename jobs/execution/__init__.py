"""Running a job: its plan, the audit of its parts, its Ray Data stage, its progress, and its submission to a cluster.

May import: jobs.inputs, jobs.media, jobs.outputs, jobs.spec, jobs.storage, cluster, cluster.runtime, actors,
actors.engine.models.checkpoint, actors.engine.models.identity, actors.engine.models.lora.files,
actors.engine.requests.tokenization, actors.grammar, params.
Never imports: torch.
"""
