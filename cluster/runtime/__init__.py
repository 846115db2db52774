"""Starts or joins Ray, and places replicas on its nodes. Only `ray_internals` uses Ray's private APIs.

May import: params.
Never imports: torch.
"""
