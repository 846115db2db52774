"""Reads a source: where a quote may start and end, and which dates and numbers it spells.

May import: params.
Never imports: ray, torch, transformers.
"""
