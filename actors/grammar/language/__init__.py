"""Expressions for sets of texts, into which constraints are translated, and parsers for regexes, GBNF and Lark.

May import: actors.grammar.limits, params.
Never imports: ray, torch, transformers.
"""
