"""Sets of characters, as sorted and disjoint inclusive ranges of code points."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
import regex

Ranges = tuple[tuple[int, int], ...]

# Surrogates are left out: UTF-8 cannot hold them.
EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return intersection(tuple(merged), EVERY_CHARACTER)


def intersection(left: Ranges, right: Ranges) -> Ranges:
    return tuple((max(a, c), min(b, d)) for a, b in left for c, d in right if a <= d and c <= b)


@lru_cache(maxsize=256)
def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), 0x10FFFF]
    return union((start, end) for start, end in zip(starts, ends, strict=True) if start <= end)


def of(characters: Iterable[str]) -> Ranges:
    return union((ord(character), ord(character)) for character in characters)


def holds(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


@lru_cache(maxsize=256)
def matching(pattern: re.Pattern[str] | regex.Pattern[str]) -> Ranges:
    """Return all characters that `pattern` matches, to list a Unicode class or property as ranges."""
    return union((run.start(), run.end() - 1) for run in pattern.finditer(_all_code_points()))


@cache
def cased_letters() -> str:
    return "".join(regex.findall(r"\p{Changes_When_Casemapped}", _all_code_points()))


@cache
def _all_code_points() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
