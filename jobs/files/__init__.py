"""Files wherever they are: paths, URIs, file systems, and the JSON and YAML that people type.

May import: params.
Never imports: ray, torch.
"""
