"""Starting or joining Ray, and placing replicas on its nodes. Only `ray_internals` knows Ray's private names.

May import: params.
Never imports: torch.
"""
