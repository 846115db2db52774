"""Helpers for local and remote files: paths, URIs, file systems, and hand-written JSON and YAML.

May import: params.
Never imports: ray, torch.
"""
