"""Where files are: paths, URIs and their file systems.

May import: nothing else of rayform.
Never imports: ray, torch.
"""
