"""JSON Schema as an expression: the document becomes nodes, nodes become branches, and branches become text."""
