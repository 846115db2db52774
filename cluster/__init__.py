"""A running model as its callers see it: the deployment that starts it, and the client that sends it requests.

May import: cluster.*, actors, params.
Never imports: torch.
"""
