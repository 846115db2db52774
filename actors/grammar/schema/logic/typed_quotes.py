"""A schema's requirements on a quoted date or number. Its keywords apply to the parsed value, not to the spelling."""

import datetime
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ...language.regexes import Pattern
from ...source.spellings import Kind, Spelling, Value
from ..reading.nodes import ALL_TYPES, NUMBERS, Bound, Count, Node, Scalar
from .conjunctions import common_count, common_types, common_values, finds


class TypedQuote(NamedTuple):
    """The bounds and other requirements on a quoted date or number.

    It refers to no nodes, so it compares equal across two translations of one schema.
    """

    kind: Kind
    types: frozenset[str]
    minimums: tuple[Bound, ...]
    """The lower bounds. Bounds on a date, here and in `maximums`, are day ordinals."""
    maximums: tuple[Bound, ...]
    values: frozenset[Scalar] | None
    banned_values: frozenset[Scalar]
    steps: tuple[Fraction, ...] = ()
    patterns: tuple[Pattern, ...] = ()
    length: Count = Count()

    def admits(self, spelling: Spelling) -> bool:
        """Tell whether masks allow the spelling, which they do if any of its readings meets the requirements."""
        return any(map(self.allows, spelling.readings))

    def allows(self, value: Value) -> bool:
        """Tell whether a parsed date or number meets the requirements."""
        scalar: Scalar
        if isinstance(value, datetime.date):
            scalar, place = value.isoformat(), Fraction(value.toordinal())
            fits = self.length.allows(len(scalar)) and all(finds(pattern, str(scalar)) for pattern in self.patterns)
        else:
            place = Fraction(value)
            scalar = int(value) if place.denominator == 1 else float(value)
            fits = ("integer" if place.denominator == 1 else "fraction") in self.types
            fits = fits and not any(place % step for step in self.steps)
        return (
            fits
            and all(_is_ordered(Fraction(str(low)), place, strictly) for low, strictly in self.minimums)
            and all(_is_ordered(place, Fraction(str(high)), strictly) for high, strictly in self.maximums)
            and (self.values is None or scalar in self.values)
            and scalar not in self.banned_values
        )


def typed_quotes(nodes: Sequence[Node]) -> list[TypedQuote]:
    """Return the requirements on a quoted date and on a quoted number, for those that the branch allows."""
    if not any(node.quote for node in nodes):
        return []
    types, listed, found = common_types(nodes), common_values(nodes), []
    values = None if listed is None else frozenset(value for kind, value in listed if kind != "boolean")
    banned = frozenset(value for node in nodes for kind, value in node.banned_values if kind != "boolean")
    if "string" in types and any(node.format == "date" for node in nodes):
        earliest = tuple(bound for node in nodes for bound in node.earliest)
        latest = tuple(bound for node in nodes for bound in node.latest)
        patterns = tuple(node.pattern for node in nodes if node.pattern)
        length = common_count(node.length for node in nodes)
        found.append(TypedQuote("date", frozenset({"string"}), earliest, latest, values, banned, (), patterns, length))
    # Without a `type`, x-quote applies only to strings.
    if types & NUMBERS and any(node.types != ALL_TYPES and not node.synthetic for node in nodes):
        minimums = tuple(bound for node in nodes for bound in node.minimums)
        maximums = tuple(bound for node in nodes for bound in node.maximums)
        steps = tuple(node.multiple_of for node in nodes if node.multiple_of)
        for digits, places in (node.decimal for node in nodes):
            steps += () if places is None else (Fraction(1, 10**places),)
            if digits is not None:
                limit = 10 ** max(digits - (places or 0), 0)
                minimums, maximums = (*minimums, Bound(-limit, True)), (*maximums, Bound(limit, True))
        found.append(TypedQuote("number", types & NUMBERS, minimums, maximums, values, banned, steps))
    return found


def _is_ordered(low: Fraction, high: Fraction, strictly: bool) -> bool:
    return low < high if strictly else low <= high
