"""Brzozowski derivatives: matches text against an expression one byte at a time.

The derivative of an expression by a byte is the expression for the text that may follow that byte.
"""

import heapq
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, pairwise

from . import ranges
from .expressions import (
    EMPTY,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Filter,
    Lexeme,
    Repeat,
    Rule,
    Sequence,
    Text,
    choice,
    filtered,
    repeat,
    sequence,
    text,
)
from .ranges import Ranges

# The byte values at which UTF-8's rules for lead and continuation bytes change.
_UTF8_CUTS = frozenset({0x80, 0x90, 0xA0, 0xC0, 0xC2, 0xE0, 0xE1, 0xED, 0xEE, 0xF0, 0xF1, 0xF4, 0xF5})
_SEARCH_STATES = 2_000


class SearchTooLong(Exception):
    """Raised when a search for a matching text visits too many states and gives up."""


class Continuation(Expression):
    """The last `length` bytes of a UTF-8 character, whose six-bit payloads must together make a number in `ranges`."""

    def __init__(self, length: int, ranges: Ranges) -> None:
        self.length = self.min_bytes = length
        self.ranges = ranges


class Derivatives:
    """Computes and caches the derivatives of expressions: what may follow a byte. Left recursion is not supported."""

    def __init__(self, *, sketched: bool = False) -> None:
        self._sketched = sketched
        self._steps: dict[tuple[Expression, int], Expression] = {}
        self._cuts: dict[Expression, frozenset[int]] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def after(self, expression: Expression, data: bytes) -> Expression:
        for byte in data:
            expression = self.step(expression, byte)
        return expression

    def matches(self, expression: Expression, value: str) -> bool:
        return self.after(expression, value.encode()).nullable

    def moves(self, expression: Expression) -> Iterator[tuple[range, Expression]]:
        """Yield each range of bytes that can come next, with the expression that remains after its first byte."""
        for low, high in pairwise(sorted(self._first_cuts(expression))):
            if (rest := self.step(expression, low)) is not NOTHING:
                yield range(low, high), rest

    def search(self, start: Expression, byte_ranks: list[int] | None = None) -> bytes | None:
        """Find a shortest text that matches `start` by A*, or None if there is none.

        Bytes of low rank are tried first. Raises SearchTooLong after too many states.
        """
        order, rank = count(), (byte_ranks or range(256)).__getitem__
        frontier = [(start.min_bytes, 0, 0, next(order), start, b"")]
        seen = set()
        while frontier:
            *_, expression, path = heapq.heappop(frontier)
            if expression.nullable:
                return path
            if expression in seen:
                continue
            seen.add(expression)
            if len(seen) > _SEARCH_STATES:
                raise SearchTooLong
            depth = len(path) + 1
            for run, rest in self.moves(expression):
                byte = min(run, key=rank)
                heapq.heappush(
                    frontier, (depth + rest.min_bytes, -depth, rank(byte), next(order), rest, path + bytes([byte]))
                )
        return None

    def proves_empty(self, expression: Expression) -> bool:
        try:
            return self.search(expression) is None
        except SearchTooLong:
            return False

    def step(self, expression: Expression, byte: int) -> Expression:
        rest = self._steps.get((expression, byte))
        if rest is None:
            rest = self._steps[expression, byte] = self._derive(expression, byte)
        return rest

    def _derive(self, expression: Expression, byte: int) -> Expression:
        match expression:
            case Text(value=value):
                return text(value[1:]) if value and value[0] == byte else NOTHING
            case Sequence(children=parts):
                return choice(
                    _prepend(self.step(part, byte), parts[index + 1 :]) for index, part in enumerate(_leading(parts))
                )
            case Choice(children=options):
                return choice([self.step(option, byte) for option in options if _may_start(option, byte)])
            case Repeat(item=item, low=low, high=high):
                return _prepend(self.step(item, byte), (repeat(item, max(low - 1, 0), high and high - 1),))
            case Characters():
                return _after_first_byte(expression.ranges, byte)
            case Continuation() if 0x80 <= byte < 0xC0:
                return _narrow(expression.ranges, byte & 0x3F, expression.length - 1)
            case Filter(required=required, excluded=excluded):
                return filtered([self.step(part, byte) for part in required], [self.step(excluded, byte)])
            case Lexeme() | Rule():
                return self.step(self._body(expression), byte)
        return NOTHING

    def _first_cuts(self, expression: Expression) -> frozenset[int]:
        """Return the boundaries that split the next byte's values into ranges that the expression treats alike."""
        if expression not in self._cuts:
            match expression:
                case Text(value=value):
                    cuts = frozenset((value[0], value[0] + 1) if value else ())
                case Characters():
                    cuts = character_cuts(expression.ranges)
                case Continuation():
                    shift = 6 * (expression.length - 1)
                    edges = {edge >> shift for span in expression.ranges for edge in span}
                    cuts = frozenset(0x80 + edge + past for edge in edges for past in (0, 1))
                case Sequence(children=parts):
                    cuts = frozenset().union(*map(self._first_cuts, _leading(parts)))
                case Lexeme() | Rule():
                    cuts = self._first_cuts(self._body(expression))
                case _:
                    cuts = frozenset().union(*map(self._first_cuts, expression.children))
            self._cuts[expression] = cuts
        return self._cuts[expression]

    def _body(self, expression: Lexeme | Rule) -> Expression:
        return expression.sketch if self._sketched and isinstance(expression, Lexeme) else expression.body


@lru_cache(maxsize=1024)
def character_cuts(spans: Ranges) -> frozenset[int]:
    """Return the boundaries that split byte values into ranges that `spans` treats alike, anywhere in a character."""
    cuts = set(_UTF8_CUTS if spans[-1][1] > 0x7F else ())
    for low, high in spans:
        cuts.update([low] if low < 0x80 else [byte + past for byte in chr(low).encode() for past in (0, 1)])
        cuts.update([high + 1] if high < 0x80 else [byte + past for byte in chr(high).encode() for past in (0, 1)])
    return frozenset(cuts)


def _may_start(option: Expression, byte: int) -> bool:
    """Tell cheaply whether `option` might start with `byte`, to avoid a cache entry for each value of a long enum."""
    head = option.children[0] if isinstance(option, Sequence) else option
    return not isinstance(head, Text) or (not head.nullable and head.value[0] == byte)


def _leading(parts: tuple[Expression, ...]) -> Iterator[Expression]:
    """Yield the parts of a sequence that can match its first byte: up to the first that cannot be empty."""
    for part in parts:
        yield part
        if not part.nullable:
            return


def _prepend(head: Expression, tail: tuple[Expression, ...]) -> Expression:
    """Concatenate `head` and `tail` as a flat choice of sequences, so equal states are identical and stay shallow."""
    if isinstance(head, Choice):
        return choice([_prepend(option, tail) for option in head.children])
    return sequence(*head.children, *tail) if isinstance(head, Sequence) else sequence(head, *tail)


def _after_first_byte(spans: Ranges, byte: int) -> Expression:
    if byte < 0x80:
        return EMPTY if ranges.holds(spans, byte) else NOTHING
    for length, marker, lowest in ((3, 0xF0, 0x10000), (2, 0xE0, 0x800), (1, 0xC0, 0x80)):
        if byte >= marker:
            return _narrow(ranges.intersection(spans, ((lowest, 0x10FFFF),)), byte - marker, length)
    return NOTHING


def _narrow(spans: Ranges, payload: int, length: int) -> Expression:
    """Return the rest of a character in `spans`, given that its bits above the last `length` bytes are `payload`."""
    base = payload << 6 * length
    inside = ranges.intersection(spans, ((base, base + 64**length - 1),))
    if not inside:
        return NOTHING
    return _continuation(length, tuple((low - base, high - base) for low, high in inside)) if length else EMPTY


_continuation = lru_cache(maxsize=4096)(Continuation)
