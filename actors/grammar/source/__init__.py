"""Analyses a source text: where a quote may start and end, and which dates and numbers it contains.

May import: params.
Never imports: ray, torch, transformers.
"""
