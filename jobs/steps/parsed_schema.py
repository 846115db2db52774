"""Derives the type of the `parsed` column from the nodes that the grammar reads a JSON Schema into.

Where no Arrow type holds every answer, it is JSON text. An output folder keeps its type for good, so these rules stay
coarser than masks, which may grow more exact: `not` and conditions never narrow a type.

The nodes are first spread into alternatives, of which an answer meets at least one. An alternative is a list of nodes
that all apply, with `$ref`, `allOf`, `anyOf` and `oneOf` followed.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ...actors.grammar.limits import Fuel
from ...actors.grammar.schema.reading.document import SchemaDocument
from ...actors.grammar.schema.reading.loader import load
from ...actors.grammar.schema.reading.nodes import ALL_TYPES, ANYTHING, NUMBERS, Node, combined
from ...params.class_schema import ClassSchema
from ...params.structured import ConstraintError
from .parsed_types import Boolean, Date, FixedPoint, Integer, JsonText, List, Map, Number, ParsedType, String, Struct

Alternative = list[Node]

MAX_DEPTH = 16  # Readers of Arrow and Parquet refuse deep nesting, in which each list counts twice.
MAX_FIELDS = 4096  # A few references that each use the next one twice spread into millions.
MAX_ALTERNATIVES = 256

# The order of a struct's fields follows from this one.
_SPREAD_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class _NoType(Exception):
    """No Arrow type holds all that this part of the schema allows."""


def parsed_types(schema: Any, disable_additional_properties: bool | None = None) -> list[ParsedType]:
    """Return the column types that can hold a schema's answers, the best first. A Pydantic class may give a finer
    one.
    """
    schemas = [schema, dict(schema)] if isinstance(schema, ClassSchema) else [schema]
    return [parsed_type(each, disable_additional_properties) for each in schemas]


def parsed_type(schema: Any, disable_additional_properties: bool | None = None) -> ParsedType:
    """Derive the type of the `parsed` column from a JSON Schema. Raise ConstraintError if the schema is malformed."""
    if isinstance(schema, ClassSchema):
        from ...actors.grammar.schema.checking.pydantic_classes import PydanticClass

        schema = PydanticClass(schema).schema_for_columns()
    document = SchemaDocument(schema)
    try:
        root = load(document, Fuel(), ignore_draft=True)
    except ConstraintError:  # The fault may lie in a keyword that the schema's draft ignores.
        root = load(document, Fuel())
    root_id = str(document.root.get("$id", "")) if isinstance(document.root, dict) else ""
    return _Deriver(root_id.rstrip("#"), disable_additional_properties).derive(root, ())


class _Deriver:
    def __init__(self, root_id: str, disable_additional_properties: bool | None) -> None:
        self._root_id = root_id
        self._closing = disable_additional_properties
        self._fields_left = MAX_FIELDS

    def derive(self, node: Node, ancestors: tuple[frozenset[str], ...]) -> ParsedType:
        self._fields_left -= 1
        try:
            alternatives = [parts for parts in self._spread(node, ()) if _types(parts) - {"null"}]
            types = {name for parts in alternatives for name in _types(parts)} - {"null"}
            if types not in ({"array"}, {"object"}):
                return _scalar_type(types, alternatives)
            identity = frozenset(part.place for parts in alternatives for part in parts if _describes_children(part))
            if identity in ancestors or len(ancestors) >= MAX_DEPTH or self._fields_left <= 0:
                raise _NoType
            ancestors = (*ancestors, identity)
            if types == {"array"}:
                return List(self.derive(_any_of(_all_of(map(_items, parts)) for parts in alternatives), ancestors))
            return self._object_type(alternatives, ancestors)
        except _NoType:
            return JsonText()

    def _spread(self, node: Node, referrers: tuple[Node, ...]) -> list[Alternative]:
        if _is_false(node):
            return []
        if node.reference is not None:
            if node in referrers or not self._is_pointer(node.reference) or "$ref" in node.unenforced:
                raise _NoType
            referrers = (*referrers, node)
        factors = []
        for logic, children, _ in (clause for name in _SPREAD_KEYWORDS for clause in node.clauses_of(name)):
            spread = [self._spread(child, referrers) for child in children]
            factors += spread if logic == "all" else [[parts for option in spread for parts in option]]
        alternatives = [[node]]
        for factor in factors:
            if sum(len(left) + len(right) for left in alternatives[:1] for right in factor[:1]) > MAX_ALTERNATIVES:
                raise _NoType
            if len(alternatives) > 1 and len(alternatives) * len(factor) > MAX_ALTERNATIVES:
                raise _NoType
            alternatives = [left + right for left in alternatives for right in factor]
        if len(alternatives) > MAX_FIELDS:
            raise _NoType
        return alternatives

    def _is_pointer(self, reference: str) -> bool:
        """Return whether a `$ref` is a JSON pointer into this schema. Other targets stay JSON text, as in old
        outputs.
        """
        resource, _, fragment = reference.partition("#")
        return resource in ("", self._root_id) and fragment[:1] in ("", "/")

    def _object_type(self, alternatives: list[Alternative], ancestors: tuple[frozenset[str], ...]) -> ParsedType:
        names = [list(self._names(parts)) for parts in alternatives]
        if any(names) and all(map(self._is_closed, alternatives)):
            members: dict[str, list[Node]] = {}
            for parts, own_names in zip(alternatives, names, strict=True):
                for name in dict.fromkeys(own_names):
                    declared = (part.properties[name] for part in parts if part.properties and name in part.properties)
                    members.setdefault(name, []).append(_all_of(declared))
            return Struct({name: self.derive(_any_of(options), ancestors) for name, options in members.items()})
        if any(part.properties for parts in alternatives for part in parts):
            raise _NoType
        values = self.derive(_any_of(_all_of(map(_unnamed_members, parts)) for parts in alternatives), ancestors)
        if isinstance(values, JsonText):
            raise _NoType
        return Map(values)

    def _names(self, parts: Alternative, depth: int = 0) -> Iterator[str]:
        """Yield every key that an object's schemas name: in properties, required lists, conditionals and
        dependencies.
        """
        if depth > MAX_DEPTH:
            raise _NoType
        for part in parts:
            yield from part.properties or ()
        for part in parts:
            yield from part.required
            conditionals = []
            for clause in part.clauses_of("if"):
                (condition, then), (_, otherwise) = (case.clauses[0].nodes for case in clause.nodes)
                conditionals += [condition, then, otherwise]
            for absent, present in (clause.nodes for clause in part.clauses_of(*_DEPENDENCIES)):
                yield from absent.properties or ()
                conditionals.append(present.clauses[0].nodes[0] if present.clauses else present)
            for conditional in conditionals:
                for branch in self._spread(conditional, ()) if conditional is not ANYTHING else ():
                    yield from self._names(branch, depth + 1)

    def _is_closed(self, parts: Alternative) -> bool:
        """Whether an object can have only the keys that its schemas name."""
        if any(part.clauses_of("enum", "const") for part in parts):
            return False
        if any(_is_false(part.additional_properties) and not part.pattern_properties for part in parts):
            return True
        if self._closing is False or any(part.pattern_properties for part in parts):
            return False
        if self._closing:
            return True
        openings = (node for part in parts for node in (part.additional_properties, part.unevaluated_properties))
        return all(map(_is_false, filter(None, openings))) and any(part.properties is not None for part in parts)


def _any_of(nodes: Iterable[Node]) -> Node:
    return combined("#", "any", list(nodes), "anyOf")


def _all_of(nodes: Iterable[Node]) -> Node:
    return combined("#", "all", list(nodes), "allOf")


def _is_false(node: Node | None) -> bool:
    return node is not None and not node.types


def _describes_children(part: Node) -> bool:
    children = part.additional_properties or part.pattern_properties or part.items or part.prefix_items
    return part.properties is not None or bool(children)


def _items(part: Node) -> Node:
    has_rest = part.item_count.allows(max(len(part.prefix_items) + 1, part.item_count.low))
    return _any_of([*part.prefix_items, *[part.items or ANYTHING] * has_rest])


def _unnamed_members(part: Node) -> Node:
    return _any_of([*part.pattern_properties.values(), part.additional_properties or ANYTHING])


def _enums(part: Node) -> Iterator[list[Node]]:
    """Yield, for each `enum` or `const`, a node for its scalars followed by one for each array and object."""
    for clause in part.clauses_of("enum", "const"):
        [listing] = clause.nodes
        yield listing.clauses[0].nodes if listing.clauses else [listing]


def _types(parts: Alternative) -> frozenset[str]:
    types = ALL_TYPES
    for part in parts:
        types &= part.types
        for scalars, *containers in _enums(part):
            types &= {name for name, _ in scalars.values or ()}.union(*(node.types for node in containers))
    return types


def _scalar_type(types: set[str], alternatives: list[Alternative]) -> ParsedType:
    if types == {"boolean"}:
        return Boolean()
    if types == {"string"}:
        dates = all(any(part.format == "date" for part in parts) for parts in alternatives)
        return Date() if dates else String()
    if types == {"integer"}:
        stated = [bound for parts in alternatives for part in parts for bound in _stated_bounds(part)]
        for span in (Integer.INT64, Integer.DECIMAL128):
            if all(span.start <= bound < span.stop for bound in stated):
                return Integer(wide=span is Integer.DECIMAL128)
    elif types and types <= NUMBERS:
        return _fixed_point(alternatives) or Number()
    raise _NoType


def _fixed_point(alternatives: list[Alternative]) -> FixedPoint | None:
    """Return the decimal type that holds every alternative, if each declares its places."""
    scale, whole = 0, 0
    for parts in alternatives:
        digits, places = next((part.decimal for part in parts if part.decimal[1] is not None), (None, None))
        if places is None:
            return None
        scale, whole = max(scale, places), max(whole, FixedPoint.MAX_DIGITS if digits is None else digits - places)
    if max(scale, *(part.decimal[0] or 0 for parts in alternatives for part in parts)) > FixedPoint.MAX_DIGITS:
        raise _NoType
    return FixedPoint(min(max(whole + scale, 1), FixedPoint.MAX_DIGITS), scale)


def _stated_bounds(part: Node) -> Iterator[float]:
    """Yield the bounds and enum numbers that a schema states. Without any, an integer is assumed to fit 64 bits."""
    yield from (bound.value + bound.exclusive for bound in part.minimums)
    yield from (bound.value - bound.exclusive for bound in part.maximums)
    for scalars, *_ in _enums(part):
        yield from (value for _, value in scalars.values or () if isinstance(value, int | float))
