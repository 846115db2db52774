"""The expression language that every constraint becomes, with its readers for regexes, GBNF and Lark.

May import: actors.grammar.limits, params.
Never imports: ray, torch, transformers.
"""
