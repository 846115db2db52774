"""Runs a job: its settings and plan, its shards on Ray Data, its progress, and submitting it to a cluster.

May import: jobs.files, jobs.media, jobs.sources, jobs.steps, jobs.student, jobs.store, cluster.*,
actors.engine.models.*, actors.engine.pooling.recipe, actors.grammar.answers, actors.grammar.compiler, actors.worker,
params.
Never imports: torch.
"""
