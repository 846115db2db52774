"""Decides which substrings of a source text count as quotes.

A quote has no white space at either end, and splits no word, number or grapheme cluster.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from .numbers import number_pattern


def _any_of(name: str, values: str) -> str:
    return "[" + "".join(rf"\p{{{name}={value}}}" for value in values.split()) + "]"


# A line may break between these letters (UAX #14), so their words have no visible ends. Full-width Latin is cased.
_UNSPACED = rf"[{_any_of('Line_Break', 'ID CJ NS SA AK AP AS H2 H3 JL JV JT')}--\p{{Cased}}]"
_LETTER = rf"(?:[A-Za-z]|[[\p{{L}}\p{{Nl}}\p{{No}}]--{_UNSPACED}])"
_MARK = _any_of("Word_Break", "Extend Format ZWJ")
WORD = regex.compile(f"{_LETTER}(?:[A-Za-z]++|{_MARK}*+{_LETTER})++", regex.VERSION1)
_EXTENDERS = _any_of("GCB", "Extend ZWJ SpacingMark")
# `\X` alone would yield every character, and a longer cluster shows in its first or its second one. Flags are matched
# apart, since `\X` takes quadratic time on a run of them.
_LONG_CLUSTER = regex.compile(
    rf"\p{{GCB=RI}}{{1,2}}{_EXTENDERS}*+|(?={_any_of('GCB', 'Prepend L')}|.(?:{_EXTENDERS}|{_any_of('GCB', 'V T')}))\X"
)
_SPACES = np.array([chr(code).isspace() for code in range(0x3002)])  # U+3000 is the last white space.


class Boundaries(NamedTuple):
    """For each offset of a source, up to and including its length, whether a quote may start or end there."""

    is_start: NDArray[np.bool_]
    is_end: NDArray[np.bool_]


@lru_cache(maxsize=8)
def boundaries(source: str) -> Boundaries:
    """Find where the quotes of `source` may start and end."""
    wholes = [WORD, number_pattern()] + [_LONG_CLUSTER] * (not source.isascii())
    depth = np.zeros(len(source) + 1, np.int8)
    for pattern in wholes:
        spans = np.fromiter(chain.from_iterable(found.span() for found in pattern.finditer(source)), np.intp)
        depth[spans[::2] + 1] += 1
        depth[spans[1::2]] -= 1
    is_between = depth.cumsum(dtype=np.int8) == 0
    is_text = ~_SPACES.take(np.frombuffer(source.encode("utf-32-le", "surrogatepass"), np.uint32), mode="clip")
    return Boundaries(is_between & np.append(is_text, False), is_between & np.append(False, is_text))


def occurrences(value: str, source: str) -> Iterator[int]:
    """Yield each offset at which `value` is a quote of `source`."""
    (is_start, is_end), start = boundaries(source), -1
    while value and (start := source.find(value, start + 1)) >= 0:
        if is_start[start] and is_end[start + len(value)]:
            yield start


def why_no_quote(value: str, source: str) -> str | None:
    """Say why `value` is not a quote of `source`, or return None if it is one."""
    if next(occurrences(value, source), None) is not None:
        return None
    if not value:
        return "a quote cannot be empty"
    if value != value.strip():
        return f"{value!r:.200} starts or ends with white space"
    reason = "splits a word, a number or a character of the source" if value in source else "is not in the source"
    return f"{value!r:.200} {reason}"
