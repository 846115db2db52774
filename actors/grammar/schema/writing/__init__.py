"""Writes the expression of all JSON texts that a schema allows.

May import: actors.grammar.language, actors.grammar.limits, actors.grammar.schema.logic, actors.grammar.schema.reading,
params.
Never imports: ray, torch, transformers.
"""
