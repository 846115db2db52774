"""Thin Ray actors around two ordinary libraries: the engine and the grammar compiler."""
