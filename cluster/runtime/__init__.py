"""Starting or joining Ray, and placing replicas on its nodes. No other package knows Ray's private names.

May import: params.
Never imports: torch.
"""
