"""Chooses each quote's span, among the occurrences of its text in the source.

In order, it prefers an occurrence that stands alone, one that no other span covers, and the one nearest to the quote's
siblings in the answer.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....params.outputs import Span
from ...source.boundaries import occurrences
from ...source.spellings import Kind, QuoteSource
from ..reading.paths import Path, pointer

# An occurrence does not stand alone in 250mg, PO-1182 or 12:30.
_JOINED_BEFORE = re.compile(r"(?<=\w)|(?<=\w[-/'\u2019])|(?<=\d[.,:])(?=\d)")
_JOINED_AFTER = re.compile(r"[-/'\u2019]?\w|(?<=\d)[.,:]\d")

_Offsets = NDArray[np.intp]


@dataclass(eq=False)
class _Quote:
    path: Path
    text: str
    starts: _Offsets
    """The start offsets of the remaining candidate occurrences. Once the quote is placed, only one is left."""


def find_spans(answer: Any, kinds: dict[str, Kind | None], source: QuoteSource) -> list[Span]:
    """Return the span in the source of each quote of a parsed answer, in the answer's order.

    `kinds` has the JSON pointer of each quote, and says whether it is a date, a number or, for None, plain text.
    """

    @cache
    def candidates(text: str, kind: Kind | None) -> _Offsets:
        starts = source.spellings(kind)[text].starts if kind else list(occurrences(text, source.text))
        joined = [
            bool(_JOINED_BEFORE.match(source.text, start) or _JOINED_AFTER.match(source.text, start + len(text)))
            for start in starts
        ]
        return np.array([start for start, is_joined in zip(starts, joined, strict=True) if not is_joined] or starts)

    quotes = [
        _Quote(path, text, candidates(text, kinds[place]))
        for path, text in _strings(answer)
        if (place := pointer(path)[1:]) in kinds
    ]
    if any(len(quote.starts) > 1 for quote in quotes):
        _Placement(quotes, source.text).place_all()
    return [Span(pointer(each.path)[1:], start := int(each.starts[0]), start + len(each.text)) for each in quotes]


class _Placement:
    def __init__(self, quotes: list[_Quote], source: str) -> None:
        self._quotes, self._source = quotes, source
        self._covered = np.zeros(len(source), np.bool_)
        self._families: dict[Path, list[_Quote]] = defaultdict(list)
        for quote in quotes:
            self._families[quote.path[:-1]].append(quote)

    def place_all(self) -> None:
        """Choose an occurrence for each quote: unique ones first, then longer ones, which may contain shorter ones."""
        for quote in sorted(self._quotes, key=lambda quote: (len(quote.starts) > 1, -len(quote.text))):
            starts, length = quote.starts, len(quote.text)
            free = starts[~(self._covered[starts] | self._covered[starts + length - 1])]
            starts = free if len(free) else starts
            start = starts[self._distances(quote, starts).argmin() if len(starts) > 1 else 0]
            quote.starts = np.array([start])
            self._covered[start : start + length] = True
        self._order_repeats()

    def _distances(self, quote: _Quote, starts: _Offsets) -> _Offsets:
        """Return the distance from each start to the quote's nearest sibling, ranked by lines and then characters."""
        siblings = self._siblings(quote)
        distances = np.full(len(starts), np.iinfo(np.intp).max)
        for sibling in [each for each in siblings if len(each.starts) == 1] or siblings:
            following = sibling.starts.searchsorted(starts)
            for nearest in (sibling.starts.take(following + side, mode="clip") for side in (-1, 0)):
                is_after = nearest < starts
                low = np.where(is_after, nearest + len(sibling.text), starts + len(quote.text))
                high = np.maximum(np.where(is_after, starts, nearest), low)
                lines = self._line_ends.searchsorted(high) - self._line_ends.searchsorted(low)
                # On a tie, prefer the occurrence that keeps the answer's order.
                is_reversed = is_after != (self._ranks[sibling] < self._ranks[quote])
                distances = np.minimum(distances, 2 * (lines * len(self._source) + high - low) + is_reversed)
        return distances

    def _siblings(self, quote: _Quote) -> list[_Quote]:
        """Return the other quotes of the same object, or the neighbours in an array, except those with equal text."""
        family = self._families[quote.path[:-1]]
        if quote.path and isinstance(quote.path[-1], int):
            at = family.index(quote)
            family = family[max(at - 1, 0) : at + 2]
        return [each for each in family if each.text != quote.text]

    def _order_repeats(self) -> None:
        """Where an array's items repeat a quote, reassign its spans to follow the order of the items in the source."""
        repeats: dict[tuple[Any, ...], list[_Quote]] = defaultdict(list)
        for quote in self._quotes:
            repeats[quote.text, *(step if isinstance(step, str) else None for step in quote.path)].append(quote)
        for quotes in (group for group in repeats.values() if len(group) > 1):
            starts = sorted((quote.starts for quote in quotes), key=lambda starts: int(starts[0]))
            if isinstance(quotes[0].path[-1], str) and all(map(self._siblings, quotes)):
                quotes.sort(key=lambda quote: int(max(self._siblings(quote), key=lambda at: len(at.text)).starts[0]))
            for quote, start in zip(quotes, starts, strict=True):
                quote.starts = start

    @cached_property
    def _ranks(self) -> dict[_Quote, int]:
        return {quote: rank for rank, quote in enumerate(self._quotes)}

    @cached_property
    def _line_ends(self) -> _Offsets:
        return np.array([found.start() for found in re.finditer("\n", self._source)], np.intp)


def _strings(root: Any) -> Iterator[tuple[Path, str]]:
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            pending += reversed([((*path, step), member) for step, member in members])
