"""Replaces the quoted dates and numbers of an answer by their parsed values, which are what the schema describes.

Only the schema can tell which strings are such quotes. In a union, a value follows the first branch that has its shape:
its types, its constants, its required keys and its quotes. The validator then checks the result in full.
"""

import datetime
import json
import threading
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from .....params.quote import NEEDS_LOCALE, QUOTE_KEYWORD
from ...limits import Fuel
from ...source.boundaries import why_no_quote
from ...source.spellings import Kind, QuoteSource, Value
from ..logic.branches import Brancher
from ..logic.conjunctions import common_types, common_values, member_schemas, required_keys
from ..logic.typed_quotes import TypedQuote, typed_quotes
from ..reading.document import SchemaDocument
from ..reading.loader import load
from ..reading.nodes import Node, typed
from ..reading.paths import Path, pointer


class QuotedValue(NamedTuple):
    kind: Kind
    spelling: str
    readings: tuple[Value, ...]


class Resolved(NamedTuple):
    value: Any
    """The answer with its typed quotes parsed: a date as ISO text, and a number as an int or a Decimal."""
    quotes: dict[Path, QuotedValue]
    faults: list[str]
    """Why the answer does not fit the schema. An empty string stands for a fault that the validator will describe."""

    def error(self) -> str | None:
        """Say what is wrong with the quoted dates and numbers, if anything."""
        for path, (_, spelling, readings) in self.quotes.items():
            if len(readings) > 1:
                return _fault(path, f"{spelling!r} can be {' or '.join(map(str, readings))}; {NEEDS_LOCALE}")
        return next(filter(None, self.faults), None)


class _Branch(NamedTuple):
    nodes: tuple[Node, ...]
    quotes: list[TypedQuote]
    types: frozenset[str]
    values: set[tuple[str, Any]] | None


class Resolver:
    """Finds and parses the quoted dates and numbers in answers to one schema, for any source. It is thread-safe."""

    def __init__(self, document: SchemaDocument) -> None:
        self._root, self._brancher = load(document, Fuel()), Brancher(Fuel())
        self._branches: dict[tuple[Node, ...], list[_Branch]] = {}
        self._lock = threading.Lock()

    def resolve(self, answer: Any, source: QuoteSource, *, find_spellings: bool = False) -> Resolved:
        """Replace the quoted dates and numbers of a JSON answer by their values.

        With `find_spellings`, the answer may already hold values, and their spellings are looked up in the source.
        """
        return _Walk(self, source, find_spellings).resolve(answer, (self._root,), ())

    def branches(self, nodes: tuple[Node, ...]) -> list[_Branch]:
        with self._lock:
            if nodes not in self._branches:
                self._branches[nodes] = [
                    _Branch(each, typed_quotes(each), common_types(each), None if listed is None else set(listed))
                    for each, _ in self._brancher.branches(nodes)
                    for listed in [common_values(each)]
                ]
            return self._branches[nodes]


class _Walk:
    def __init__(self, resolver: Resolver, source: QuoteSource, find_spellings: bool) -> None:
        self._resolver, self._source, self._find_spellings = resolver, source, find_spellings
        # A memo, or nested unions would take exponential time.
        self._done: dict[tuple[Path, tuple[Node, ...]], Resolved] = {}

    def resolve(self, value: Any, nodes: Iterable[Node], path: Path) -> Resolved:
        if (key := (path, tuple(nodes))) not in self._done:
            branches = self._resolver.branches(key[1])
            options = [self._typed(value, quote, path) for branch in branches for quote in branch.quotes]
            options += [self._untyped(value, branch, path) for branch in branches]
            self._done[key] = min(options, key=lambda option: len(option.faults), default=Resolved(value, {}, [""]))
        return self._done[key]

    def _typed(self, value: Any, quote: TypedQuote, path: Path) -> Resolved:
        spellings = self._source.spellings(quote.kind)
        written = value if isinstance(value, str) and value in spellings else None
        if written is None and self._find_spellings and (meant := _value_of(value, quote.kind)) is not None:
            matches = [text for text, spelling in spellings.items() if meant in spelling.readings]
            written = min(matches, key=lambda text: len(spellings[text].readings), default=None)
        if written is None:
            reason = f"{value!r:.200} is not a {quote.kind} as the source spells it"
            if isinstance(value, int | float | Decimal) and not self._find_spellings:
                reason = f"{value} must be a string that is copied from the source"
            return Resolved(value, {}, [_fault(path, reason)])
        readings = spellings[written].readings
        if (reading := next(filter(quote.allows, readings), None)) is None:
            reason = f"{written!r} is {' or '.join(map(str, readings))}, which the schema does not allow"
            return Resolved(value, {}, [_fault(path, reason)])
        exact = str(reading) if isinstance(reading, datetime.date) else reading
        plain = exact if quote.types != {"integer"} else int(exact)
        return Resolved(plain, {path: QuotedValue(quote.kind, written, readings)}, [])

    def _untyped(self, value: Any, branch: _Branch, path: Path) -> Resolved:
        nodes = branch.nodes
        if isinstance(value, dict) and "object" in branch.types and branch.values is None:
            parts = {key: self.resolve(part, member_schemas(nodes, key), (*path, key)) for key, part in value.items()}
            missing = ["" for key in required_keys(nodes) if key not in value]
            return _joined({key: part.value for key, part in parts.items()}, parts.values(), missing)
        if isinstance(value, list) and "array" in branch.types and branch.values is None:
            items = [self.resolve(item, _item_schemas(nodes, at), (*path, at)) for at, item in enumerate(value)]
            miscounted = ["" for node in nodes if not node.item_count.allows(len(value))]
            return _joined([item.value for item in items], items, miscounted)
        if isinstance(value, dict | list):
            return Resolved(value, {}, [""] * _MISSHAPEN)
        scalar = typed(float(value) if isinstance(value, Decimal) else value)
        fits = scalar[0] in branch.types and (branch.values is None or scalar in branch.values)
        fits = fits and not any(scalar[0] in quote.types for quote in branch.quotes)
        if fits and isinstance(value, str) and any(node.quote for node in nodes):
            reason = why_no_quote(value, self._source.text)
            return Resolved(value, {}, [_fault(path, reason)] if reason else [])
        return Resolved(value, {}, [] if fits else [""])


# The fault count for an array or object under a branch of another type, so that any branch of its own type wins.
_MISSHAPEN = 1_000


def _joined(value: Any, parts: Iterable[Resolved], faults: list[str]) -> Resolved:
    quotes: dict[Path, QuotedValue] = {}
    for part in parts:
        quotes |= part.quotes
        faults += part.faults[:1]
    return Resolved(value, quotes, faults)


def _item_schemas(nodes: Iterable[Node], index: int) -> Iterable[Node]:
    return filter(None, (node.prefix_items[index] if index < len(node.prefix_items) else node.items for node in nodes))


def _value_of(value: Any, kind: Kind) -> Value | None:
    try:
        if kind == "date":
            return datetime.date.fromisoformat(value)
        return Decimal(json.loads(str(value), parse_float=Decimal))
    except (TypeError, ValueError, ArithmeticError):
        return None


def _fault(path: Path, reason: str) -> str:
    return f"{QUOTE_KEYWORD} fails at {pointer(path)}: {reason}"
