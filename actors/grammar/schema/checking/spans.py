"""Where in the source the quotes of a value stand."""

from collections.abc import Collection, Iterator
from typing import Any

from .....params.outputs import Span
from ...source import occurrences
from ..reading.paths import Path, pointer


def find_spans(value: Any, quoted: Collection[str], source: str) -> list[Span]:
    """`quoted` has the JSON pointers of the strings that are quotes. The spans are in the order of the answer.

    The same field of an array's items takes one occurrence after the other, and the first again when none is left.
    """
    spans = []
    untaken: dict[tuple[tuple[str | None, ...], str], tuple[int, Iterator[int]]] = {}
    for path, string in _strings(value):
        if (place := pointer(path)[1:]) not in quoted:
            continue
        key = tuple(step if isinstance(step, str) else None for step in path), string
        if key in untaken:
            first, others = untaken[key]
            start = next(others, first)
        else:
            others = occurrences(string, source)
            start = next(others)
            untaken[key] = start, others
        spans.append(Span(place, start, start + len(string)))
    return spans


def _strings(root: Any) -> Iterator[tuple[Path, str]]:
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            pending += reversed([((*path, step), member) for step, member in members])
