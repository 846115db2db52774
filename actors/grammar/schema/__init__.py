"""JSON Schema: the one reading of it, its translation into the expression language, and its validator.

May import: actors.grammar.language, actors.grammar.limits, actors.grammar.source, params.
Never imports: ray, torch, transformers.
"""
