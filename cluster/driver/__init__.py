"""The driver actor: its queue, routing, mask cache, retries and scaling, and its pools of replicas and compilers.

May import: cluster.runtime, actors, actors.engine.models.identity, params.
Never imports: torch.
"""
