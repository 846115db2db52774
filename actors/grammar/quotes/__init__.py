"""Token masks for quotes. The schema's grammar has a placeholder for each quote, filled from each request's source.

May import: actors.grammar.*, params.
Never imports: ray, torch, transformers.
"""
