"""Thin Ray actors, the worker and the compiler, around two ordinary libraries: `engine` and `grammar`.

May import: actors.engine, actors.engine.execution.rendezvous, actors.engine.models.identity, actors.grammar, params.
"""
