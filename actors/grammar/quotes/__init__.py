"""Masks for quotes: the schema's grammar has a placeholder for each, and a request's own source fills it.

May import: actors.grammar.*, params.
Never imports: ray, torch, transformers.
"""
