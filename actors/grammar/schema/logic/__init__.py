"""Simplifies the logic of a schema's nodes: conjunctions, negations and disjunctive normal form.

May import: actors.grammar.language, actors.grammar.limits, actors.grammar.schema.reading, actors.grammar.source,
params.
Never imports: ray, torch, transformers.
"""
