"""Running a job: its plan, its stage on Ray Data, its progress, and its submission to a cluster.

May import: jobs.inputs, jobs.outputs, jobs.spec, jobs.storage, cluster, cluster.runtime, actors,
actors.engine.models.checkpoint, actors.grammar, params.
Never imports: torch.
"""
