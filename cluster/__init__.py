"""A running model as its callers see it: the deployment that starts it, and the client that sends it requests.

May import: cluster.*, actors, actors.engine.models.identity, params.
Never imports: torch.
"""
