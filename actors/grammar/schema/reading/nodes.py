"""A schema in one vocabulary whatever its draft, with references followed and conditions written as logic."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ...language.regexes import Pattern

Scalar = None | bool | int | float | str

# JSON Schema's "number" is split in two, so that no value has two types.
NUMBERS = frozenset({"integer", "fraction"})
ALL_TYPES = NUMBERS | {"null", "boolean", "string", "array", "object"}


class Bound(NamedTuple):
    value: int | float
    exclusive: bool = False


class Count(NamedTuple):
    low: int = 0
    high: int | None = None

    def __and__(self, other: "Count") -> "Count":
        highs = [high for high in (self.high, other.high) if high is not None]
        return Count(max(self.low, other.low), min(highs, default=None))

    def allows(self, number: int) -> bool:
        return self.low <= number and (self.high is None or number <= self.high)


class Clause(NamedTuple):
    """Other schemas that apply to the same value."""

    logic: Literal["all", "any", "one", "not"]
    nodes: list["Node"]
    keyword: str


@dataclass(eq=False)
class Node:
    """One schema. Each field's default allows everything."""

    place: str
    synthetic: bool = False
    """It comes from a rewriting, so the properties and items that it names do not count as declared."""
    clauses: list[Clause] = field(default_factory=list)
    unenforced: list[str] = field(default_factory=list)
    """Keywords that were left out, so that the node allows more than its schema."""
    negation: "Node | None" = None
    """Made when it is first needed."""
    reference: str | None = None
    """Its `$ref` as written. The target is among the clauses."""

    types: frozenset[str] = ALL_TYPES
    values: dict[tuple[str, Scalar], None] | None = None
    """The only values allowed, by `typed`."""
    banned_values: dict[tuple[str, Scalar], None] = field(default_factory=dict)

    minimums: list[Bound] = field(default_factory=list)
    maximums: list[Bound] = field(default_factory=list)
    multiple_of: Fraction | None = None
    number_pattern: Pattern | None = None
    decimal: tuple[int | None, int | None] = (None, None)
    """The most digits and the most decimal places of a Decimal."""

    length: Count = field(default_factory=Count)
    pattern: Pattern | None = None
    banned_pattern: Pattern | None = None
    format: str | None = None
    quote: bool | None = None
    """Whether a string, or a number under a `type`, has to be a quote, or has to be none."""
    earliest: list[Bound] = field(default_factory=list)
    """The bounds of a quoted date, as ordinals."""
    latest: list[Bound] = field(default_factory=list)
    number_in_string: frozenset[str] | None = None
    """A string has to spell a number of these types, which meets this node's bounds."""

    item_count: Count = field(default_factory=Count)
    prefix_items: list["Node"] = field(default_factory=list)
    items: "Node | None" = None
    contains: "Node | None" = None
    contains_count: Count = field(default_factory=lambda: Count(1))
    unique_items: bool = False
    unevaluated_items: "Node | None" = None

    property_count: Count = field(default_factory=Count)
    properties: dict[str, "Node"] | None = None
    property_order: list[str] = field(default_factory=list)
    """The keys that are written first."""
    required: list[str] = field(default_factory=list)
    pattern_properties: dict[Pattern, "Node"] = field(default_factory=dict)
    additional_properties: "Node | None" = None
    property_names: "Node | None" = None
    unevaluated_properties: "Node | None" = None
    breaks_members_of: "Node | None" = None
    """Some member is one that this other node's `pattern_properties` or `additional_properties` refuses."""

    def clauses_of(self, *keywords: str) -> list[Clause]:
        return [clause for clause in self.clauses if clause.keyword in keywords]

    @cached_property
    def is_blank(self) -> bool:
        """Whether it asks nothing of a value, its clauses aside. Only for a node that is filled in."""
        return all(getattr(self, name) == default for name, default in _DEFAULTS.items())

    @cached_property
    def canonical(self) -> "Node":
        """The node less what only wraps it, such as a reference, so that equal schemas are translated once."""
        node, seen = self, set()
        while node.is_blank and node not in seen:
            seen.add(node)
            match node.clauses:
                case []:
                    return ANYTHING
                case [Clause("all", [inner])]:
                    node = inner
        return node


def synthetic(place: str, **fields: Any) -> Node:
    return Node(place, synthetic=True, **fields)


def combined(place: str, logic: Literal["all", "any", "not"], nodes: list[Node], keyword: str) -> Node:
    return synthetic(place, clauses=[Clause(logic, nodes, keyword)])


def never(place: str) -> Node:
    return synthetic(place, types=frozenset())


def only(type_name: str) -> frozenset[str]:
    return NUMBERS if type_name == "number" else frozenset({type_name})


def typed(value: Scalar) -> tuple[str, Scalar]:
    """A key under which values are equal as JSON has them: 1 is 1.0, and is not true."""
    if isinstance(value, bool):
        return "boolean", value
    if isinstance(value, int | float):
        return "integer" if value == int(value) else "fraction", value
    return "null" if value is None else "string", value


ANYTHING = synthetic("#")
_DEFAULTS = {
    name: value
    for name, value in vars(ANYTHING).items()
    if name not in {"place", "synthetic", "clauses", "negation", "reference"}
}
