"""Reads a schema of any draft or dialect into one tree of nodes.

May import: actors.grammar.language, actors.grammar.limits, params.
Never imports: ray, torch, transformers.
"""
