"""The types that the other packages exchange: settings, requests, outputs and their bytes.

May import: nothing else of rayform.
Never imports: ray, torch.
"""
