"""The draft-independent form of a schema: nodes with references resolved, and conditions rewritten as boolean logic."""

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
    """Subschemas that apply to the same value as their parent node, joined by allOf, anyOf, oneOf or not."""

    logic: Literal["all", "any", "one", "not"]
    nodes: list["Node"]
    keyword: str


@dataclass(eq=False)
class Node:
    """One subschema, with its keywords as fields. Each field's default allows every value."""

    place: str
    synthetic: bool = False
    """Whether rayform generated this node. The properties and items of such a node do not count as declared."""
    clauses: list[Clause] = field(default_factory=list)
    unenforced: list[str] = field(default_factory=list)
    """The keywords that this node does not express, so that it allows more values than its schema."""
    negation: "Node | None" = None
    """The cached negation of this node, set by `negated`."""
    reference: str | None = None
    """The node's `$ref` as written. The target is among the clauses."""

    types: frozenset[str] = ALL_TYPES
    values: dict[tuple[str, Scalar], None] | None = None
    """The only values allowed (`enum` or `const`), as keys from `typed`. None allows any value."""
    banned_values: dict[tuple[str, Scalar], None] = field(default_factory=dict)

    minimums: list[Bound] = field(default_factory=list)
    maximums: list[Bound] = field(default_factory=list)
    multiple_of: Fraction | None = None
    number_pattern: Pattern | None = None
    decimal: tuple[int | None, int | None] = (None, None)
    """The maximum number of digits and the maximum number of decimal places of a Decimal."""

    length: Count = field(default_factory=Count)
    pattern: Pattern | None = None
    banned_pattern: Pattern | None = None
    format: str | None = None
    quote: bool | None = None
    """True if the value must be a quote, False if it must not be. This applies to numbers only under a `type`."""
    earliest: list[Bound] = field(default_factory=list)
    """The lower bounds of a quoted date, as day ordinals. `latest` has the upper bounds."""
    latest: list[Bound] = field(default_factory=list)
    number_in_string: frozenset[str] | None = None
    """If set, a string must spell a number of one of these types, within this node's numeric bounds."""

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
    """The keys that are generated first, from Gemini's `propertyOrdering`."""
    required: list[str] = field(default_factory=list)
    pattern_properties: dict[Pattern, "Node"] = field(default_factory=dict)
    additional_properties: "Node | None" = None
    property_names: "Node | None" = None
    unevaluated_properties: "Node | None" = None
    breaks_members_of: "Node | None" = None
    """If set, some property must violate that node's `pattern_properties` or `additional_properties`."""

    def clauses_of(self, *keywords: str) -> list[Clause]:
        return [clause for clause in self.clauses if clause.keyword in keywords]

    @cached_property
    def is_blank(self) -> bool:
        """Whether the node has no constraint other than its clauses.

        Cached, so read it only once the node is loaded.
        """
        return all(getattr(self, name) == default for name, default in _DEFAULTS.items())

    @cached_property
    def canonical(self) -> "Node":
        """The node without wrappers such as a bare `$ref`, so that equal schemas are translated only once."""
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
    """Return a (type, value) key that compares as JSON values do: 1 equals 1.0, and does not equal true."""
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
