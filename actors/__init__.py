"""Thin Ray actors, the worker and the compiler, around two ordinary libraries: `engine` and `grammar`.

May import: actors.engine, actors.engine.execution.rendezvous, actors.grammar, params.
"""
