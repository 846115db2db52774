"""JSON Schema: reading it, simplifying its logic, writing its grammar, and checking finished answers.

May import: nothing else of rayform.
Never imports: ray, torch, transformers.
"""
