"""Builds the expression for the JSON nulls, booleans, numbers and strings that a branch of a schema allows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from itertools import pairwise

from ...language.expressions import (
    ANY_TEXT,
    NOTHING,
    Characters,
    Expression,
    Repeat,
    choice,
    filtered,
    lexeme,
    repeat,
    text,
)
from ..logic.conjunctions import common_count, common_types, common_values
from ..logic.typed_quotes import typed_quotes
from ..reading.formats import format_strings
from ..reading.nodes import NUMBERS, Bound, Count, Node, Scalar, typed
from .builder import Builder
from .numbers import SKETCH, can_enforce, numbers, within
from .slots import TextQuote
from .strings import literal, quoted, with_length


def scalars(builder: Builder, nodes: Sequence[Node]) -> Expression:
    quotes = typed_quotes(nodes)
    types = common_types(nodes).difference(*(quote.types for quote in quotes))
    return choice([_untyped_scalars(builder, nodes, types), *map(builder.quote, quotes)])


def _untyped_scalars(builder: Builder, nodes: Sequence[Node], types: frozenset[str]) -> Expression:
    is_quote = any(node.quote for node in nodes)
    if (values := listed_values(builder, nodes)) is not None:
        values = [value for value in values if typed(value)[0] in types]
        words = [value for value in values if isinstance(value, str)] if is_quote else []
        quotes = builder.quote(TextQuote(choice(map(text, words)), Count())) if words else NOTHING
        values = [value for value in values if not (is_quote and isinstance(value, str))]
        whole = [int(value) for value in values if isinstance(value, float) and value.is_integer()]
        return choice([lexeme(choice(map(literal, [*values, *whole]))), quotes])
    banned = {value for node in nodes for value in node.banned_values}
    options = [
        literal(value) for value in (None, False, True) if typed(value)[0] in types and typed(value) not in banned
    ]
    if types & NUMBERS:
        options += [lexeme(spellings, SKETCH) for spellings in _numbers(builder, nodes, types & NUMBERS)]
    if "string" in types:
        options.append(_quotes(builder, nodes) if is_quote else quoted(strings(builder, nodes)))
    return choice(options)


def listed_values(builder: Builder, nodes: Sequence[Node]) -> list[Scalar] | None:
    """Return the values of the branch's enum that satisfy its other keywords, or None if it has no enum."""
    if (values := common_values(nodes)) is None:
        return None
    builder.fuel.spend(len(values) // 4, nodes[0].place)
    allowed_strings = _described_strings(builder, nodes) if any(kind == "string" for kind, _ in values) else NOTHING
    low, high, step = _number_range(nodes)

    def is_allowed(value: Scalar) -> bool:
        if isinstance(value, str):
            return allowed_strings is ANY_TEXT or builder.derivatives.matches(allowed_strings, value)
        if value is None or isinstance(value, bool):
            return True
        return within(value, low, high) and not (step and Fraction(str(value)) % step)

    return [value for _, value in values if is_allowed(value)]


def strings(builder: Builder, nodes: Sequence[Node]) -> Expression:
    """Return the expression for the strings that the branch allows, without JSON's quotation marks or escapes."""
    if (values := listed_values(builder, nodes)) is not None:
        return choice(text(value) for value in values if isinstance(value, str))
    return _described_strings(builder, nodes) if "string" in common_types(nodes) else NOTHING


def _quotes(builder: Builder, nodes: Sequence[Node]) -> Expression:
    allowed, length = _strings_of_any_length(builder, nodes), common_count([Count(1), *(node.length for node in nodes)])
    if builder.is_empty(with_length(allowed, length), nodes[0].place):
        return NOTHING
    # The source is searched once for each state of a pattern, so turn a counted repeat into a cheaper length limit.
    if isinstance(allowed, Repeat) and isinstance(allowed.item, Characters):
        return builder.quote(TextQuote(repeat(allowed.item), length & Count(allowed.low, allowed.high)))
    return builder.quote(TextQuote(allowed, length))


def _described_strings(builder: Builder, nodes: Sequence[Node]) -> Expression:
    allowed = with_length(_strings_of_any_length(builder, nodes), common_count(node.length for node in nodes))
    return NOTHING if nodes and builder.is_empty(allowed, nodes[0].place) else allowed


def _strings_of_any_length(builder: Builder, nodes: Sequence[Node]) -> Expression:
    required, excluded = [], []
    for node in nodes:
        if node.pattern:
            required.append(node.pattern.strings)
            if not node.pattern.exact:
                builder.leave_unenforced("pattern", node.place)
        if node.format:
            if formatted := format_strings(node.format):
                required.append(formatted)
            else:
                builder.leave_unenforced("format", node.place)
        if node.number_in_string:
            required.append(choice(_numbers(builder, [node], node.number_in_string)))
        if node.banned_pattern:
            excluded.append(node.banned_pattern.strings)
        excluded += [text(value) for _, value in node.banned_values if isinstance(value, str)]
    return filtered(required, excluded)


def _numbers(builder: Builder, nodes: Sequence[Node], types: frozenset[str]) -> list[Expression]:
    """Return the expressions for the branch's numbers, one for each interval between banned values."""
    low, high, step = _number_range(nodes)
    if step and not can_enforce(step, low, high):
        step = None
        for node in nodes:
            if node.multiple_of:
                builder.leave_unenforced("multipleOf", node.place)
    banned = {value for node in nodes for kind, value in node.banned_values if kind in NUMBERS}
    holes = sorted(value for value in banned if isinstance(value, int | float) and within(value, low, high))
    edges = [low, *(Bound(hole, exclusive=True) for hole in holes), high]
    if low or high or step or holes:
        builder.fuel.spend((1_000 if step else 20) * len(edges), nodes[0].place)
    pieces = [numbers(types, start, end, step) for start, end in pairwise(edges)]
    if patterns := [node.number_pattern.strings for node in nodes if node.number_pattern]:
        pieces = [filtered([piece, *patterns]) for piece in pieces]
    elif "integer" in types:
        return pieces
    return [piece for piece in pieces if not builder.is_empty(piece, nodes[0].place)]


def _number_range(nodes: Sequence[Node]) -> tuple[Bound | None, Bound | None, Fraction | None]:
    low = max((bound for node in nodes for bound in node.minimums), default=None)
    maximums = (bound for node in nodes for bound in node.maximums)
    high = min(maximums, key=lambda bound: (bound.value, not bound.exclusive), default=None)
    steps = [node.multiple_of for node in nodes if node.multiple_of]
    return low, high, reduce(_common_multiple, steps) if steps else None


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))
