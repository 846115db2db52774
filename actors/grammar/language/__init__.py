"""Sets of texts as expressions: read from regexes and GBNF, and written for llguidance and outlines-core."""
