"""The grammar compiler: from a constraint to token masks, forced tokens and a validator.

May import: actors.grammar.*, params.
Never imports: ray, torch, transformers.
"""
