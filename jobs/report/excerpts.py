"""Shortens a long text to a few passages for display, with its quotes marked."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

WHOLE = 900
"""The longest text, in characters, that is shown in full."""
CONTEXT = 140
QUOTE_ENDS = 200
MAX_QUOTES = 40


class Highlight(NamedTuple):
    """A quoted range of a text, with its field's name and the index of its colour."""

    start: int
    end: int
    name: str
    colour: int


class Piece(NamedTuple):
    text: str
    quotes: tuple[Highlight, ...] = ()
    """The quotes that cover this piece of text, the shortest first."""
    skipped: int = 0
    """The number of omitted characters that this piece stands for, if it is a gap."""


def excerpt(text: str, quotes: list[Highlight], within: range | None = None) -> list[Piece]:
    within = range(len(text)) if within is None else range(within.start, min(within.stop, len(text)))
    quotes = sorted(quotes[:MAX_QUOTES], key=lambda quote: quote.end - quote.start)
    pieces, position = [], 0
    for start, end in _passages(quotes, within):
        if start > position:
            pieces.append(Piece("", skipped=start - position))
        edges = sorted({start, end, *(edge for quote in quotes for edge in quote[:2] if start < edge < end)})
        for left, right in pairwise(edges):
            pieces.append(Piece(text[left:right], tuple(each for each in quotes if each.start <= left < each.end)))
        position = end
    return [*pieces, Piece("", skipped=len(text) - position)] if position < len(text) else pieces


def _passages(quotes: list[Highlight], within: range) -> Iterator[tuple[int, int]]:
    if len(within) <= WHOLE:
        yield within.start, within.stop
        return
    wanted = [(within.start, within.start + (CONTEXT if quotes else WHOLE - CONTEXT))]
    wanted += [] if quotes else [(within.stop - CONTEXT, within.stop)]
    for quote in quotes:
        wanted.append((quote.start - CONTEXT, min(quote.end, quote.start + QUOTE_ENDS)))
        wanted.append((max(quote.start, quote.end - QUOTE_ENDS), quote.end + CONTEXT))
    start = end = within.start
    for left, right in sorted(wanted):
        if left > end + CONTEXT // 2:  # A shorter gap is not worth its notice.
            yield start, min(end, within.stop)
            start = left
        end = max(end, right)
    yield start, min(end, within.stop)
