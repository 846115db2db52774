"""Indexes a source text for masks: its JSON-escaped bytes, and a trie of the quotes that each slot can take.

The trie is built lazily, only where an answer or a mask goes. Every node is a prefix of at least one valid quote.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ..language.expressions import ANY_TEXT, Expression
from ..schema.reading.nodes import Count
from ..schema.writing.slots import TextQuote
from ..schema.writing.strings import escaped
from ..source.boundaries import Boundaries
from ..vocabulary import Vocabulary
from .reach import farthest_ends

Step = Callable[[Expression, int], Expression]
_Occurrences = list[list[int]] | NDArray[np.int32]
"""For each occurrence, the byte offsets of its start and of the farthest end that it can reach."""

_ASCII_WIDTHS = np.array([len(json.dumps(chr(code), ensure_ascii=False)) - 2 for code in range(129)], np.int32)
_WIDER_FROM = np.array([0x80, 0x800, 0x10000], np.uint32)
# Up to this many occurrences, a list is faster than an array.
_FEW = 96
# Deeper nodes with many occurrences are not cached, or a repetitive source would fill the memory with them.
_KEPT_DEPTH = 8
_SEARCHED_OCCURRENCES = 32


class SourceIndex:
    def __init__(self, source: str, edges: Boundaries, vocabulary: Vocabulary, step: Step) -> None:
        self.data = json.dumps(source, ensure_ascii=False)[1:-1].encode()
        self.step = step
        codes = np.frombuffer(source.encode("utf-32-le"), np.uint32)
        self.offsets = np.zeros(len(source) + 1, np.int32)
        """The byte offset in `data` of each character of the source."""
        widths = _ASCII_WIDTHS[np.minimum(codes, 128)] + _WIDER_FROM.searchsorted(codes, side="right")
        np.cumsum(widths, out=self.offsets[1:])
        self._edges = edges
        self.is_end = np.zeros(len(self.data) + 1, np.bool_)
        """For each offset in `data`, whether a quote may end there."""
        self.is_end[self.offsets[edges.is_end]] = True
        unspelled = [ord(character) for character in set(source) if not _can_spell(vocabulary, character)]
        self._barriers = np.append(np.flatnonzero(np.isin(codes, unspelled)) if unspelled else [], len(source))

    def root(self, slot: TextQuote) -> "QuotePrefix | None":
        """Return the root of the trie of the source's quotes that fit `slot`, or None if there are none."""
        pattern = None if slot.strings is ANY_TEXT else escaped(slot.strings)
        occurrences = self._starts(slot, pattern)
        return QuotePrefix(self, slot, _compact(occurrences), 0, pattern) if len(occurrences) else None

    def earliest_end(self, start: int, slot: TextQuote) -> int:
        """Return the byte offset at which a quote that begins at `start` reaches the slot's minimum length."""
        offsets = self.offsets.data
        return offsets[bisect_left(offsets, start) + max(slot.length.low, 1)]

    def _starts(self, slot: TextQuote, pattern: Expression | None) -> NDArray[np.int32]:
        (is_start, is_end), offsets = self._edges, self.offsets
        edges = np.flatnonzero(is_start | is_end).astype(np.int32)
        starts = edges[:-1]
        limits = self._barriers[self._barriers.searchsorted(starts)].astype(np.int32)
        if slot.length.high is not None:
            limits = np.minimum(limits, starts + slot.length.high)
        if pattern is None:
            possible = np.append(0, np.flatnonzero(is_end))
            ends = offsets[possible[possible.searchsorted(limits, side="right") - 1]]
        else:
            found = farthest_ends(
                self.data, offsets[edges].data, self.is_end.data, offsets[limits].data, pattern, self.step
            )
            ends = np.array(found, np.int32)
        least = starts + max(slot.length.low, 1)
        long_enough = (least < len(offsets)) & (ends >= offsets.take(least, mode="clip"))
        return np.stack([offsets[starts], ends], axis=1).compress(long_enough & is_start[starts], axis=0)


def listed_root(quotes: Iterable[str], vocabulary: Vocabulary, step: Step) -> "QuotePrefix | None":
    """Return the root of a trie of exactly these quotes, less any that the tokenizer cannot encode, or None."""
    spelled = [quote for quote in quotes if all(_can_spell(vocabulary, character) for character in quote)]
    if not spelled:
        return None
    text, edges = "".join(spelled), np.cumsum([0, *map(len, spelled)])
    is_edge = np.zeros(len(text) + 1, np.bool_)
    is_edge[edges] = True
    index = SourceIndex(text, Boundaries(is_edge, is_edge), vocabulary, step)
    occurrences = np.stack([index.offsets[edges[:-1]], index.offsets[edges[1:]]], axis=1)
    return QuotePrefix(index, TextQuote(ANY_TEXT, Count()), _compact(occurrences), 0, None)


class QuotePrefix:
    """A node of the quote trie: a prefix of `depth` bytes, with the positions at which it occurs in the source."""

    __slots__ = ("_children", "_ending", "_index", "_occurrences", "_pattern", "_slot", "depth")

    def __init__(
        self, index: SourceIndex, slot: TextQuote, occurrences: _Occurrences, depth: int, pattern: Expression | None
    ) -> None:
        self._index, self._slot, self._occurrences, self.depth, self._pattern = index, slot, occurrences, depth, pattern
        self._children: dict[int, QuotePrefix] | None = None
        self._ending: bytes | None = None

    def is_quote(self) -> bool:
        """Tell whether this prefix is a complete quote, so that the string may end here."""
        occurrences, depth, index = self._occurrences, self.depth, self._index
        if not depth or (self._pattern is not None and not self._pattern.nullable):
            return False
        first = occurrences[0][0]
        if self._slot.length.low > 1 and first + depth < index.earliest_end(first, self._slot):
            return False
        if isinstance(occurrences, list):
            return any(index.is_end[start + depth] for start, _ in occurrences)
        return bool(index.is_end[occurrences[:, 0] + depth].any())

    def children(self) -> dict[int, "QuotePrefix"]:
        """Return the child nodes, keyed by the next byte."""
        if self._children is not None:
            return self._children
        index, pattern = self._index, self._pattern
        children = {
            byte: QuotePrefix(index, self._slot, occurrences, self.depth + 1, pattern and index.step(pattern, byte))
            for byte, occurrences in self._by_next_byte().items()
        }
        if self.depth < _KEPT_DEPTH or isinstance(self._occurrences, list):
            self._children = children
        return children

    def after(self, data: bytes) -> "QuotePrefix":
        run = self
        for byte in data:
            run = run.children()[byte]
        return run

    def only_way(self, longest: int) -> bytes | None:
        """Return up to `longest` bytes that follow this prefix in the source, or None if it occurs more than once."""
        if len(self._occurrences) > 1:
            return None
        start, end = self._occurrences[0]
        return self._index.data[start + self.depth : min(end, start + self.depth + longest)]

    def ending(self) -> bytes:
        """Return a short text that completes this prefix into a quote. Only the shortest occurrences are searched."""
        if self._ending is None:
            occurrences = np.asarray(self._occurrences)
            nearest = np.argsort(occurrences[:, 1] - occurrences[:, 0], kind="stable")[:_SEARCHED_OCCURRENCES]
            endings = (self._ending_at(start) for start in occurrences[nearest, 0].tolist())
            self._ending = b"" if self.is_quote() else min(endings, key=len)
        return self._ending

    def _ending_at(self, start: int) -> bytes:
        index, pattern, written = self._index, self._pattern, start + self.depth
        is_end, earliest = index.is_end.data, index.earliest_end(start, self._slot)
        end = written if pattern else max(written, earliest)
        while end < earliest or not is_end[end] or (pattern and not pattern.nullable):
            pattern = pattern and index.step(pattern, index.data[end])
            end += 1
        return index.data[written:end]

    def _by_next_byte(self) -> dict[int, _Occurrences]:
        occurrences, depth, data = self._occurrences, self.depth, self._index.data
        if isinstance(occurrences, list):
            groups: dict[int, list[list[int]]] = {}
            for occurrence in occurrences:
                if (position := occurrence[0] + depth) < occurrence[1]:
                    groups.setdefault(data[position], []).append(occurrence)
            return dict(groups)
        alive = occurrences.compress(occurrences[:, 0] + depth < occurrences[:, 1], axis=0)
        following = np.frombuffer(data, np.uint8).take(alive[:, 0] + depth)
        ordered = alive.take(following.argsort(kind="stable"), axis=0)  # numpy uses a radix sort for bytes.
        counts = np.bincount(following)
        present = np.flatnonzero(counts)
        spans = zip(present.tolist(), counts[present].tolist(), counts.cumsum()[present].tolist(), strict=True)
        return {byte: _compact(ordered[end - count : end]) for byte, count, end in spans}


def _compact(occurrences: NDArray[np.int32]) -> _Occurrences:
    return occurrences if len(occurrences) > _FEW else occurrences.tolist()


@lru_cache(maxsize=16_384)
def _can_spell(vocabulary: Vocabulary, character: str) -> bool:
    """Tell whether the vocabulary can encode the character. If not, a quote through it could never be finished."""
    return vocabulary.spell_shortest(json.dumps(character, ensure_ascii=False)[1:-1].encode()) is not None
