"""Checks a finished answer against the user's own schema or class, and finds the spans of its quotes.

May import: actors.grammar.limits, actors.grammar.schema.logic, actors.grammar.schema.reading,
actors.grammar.source, params.
Never imports: ray, torch, transformers.
"""
