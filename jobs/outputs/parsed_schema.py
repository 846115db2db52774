"""Derives the type of the `parsed` column from a JSON Schema. Where no Arrow type holds every answer, it is JSON text.

A schema is first spread into alternatives, of which an answer meets at least one. An alternative is a list of plain
schemas that all apply, with `$ref`, `allOf`, `anyOf` and `oneOf` followed.
"""

import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .parsed_types import Boolean, Date, Integer, JsonText, List, Map, Number, ParsedType, String, Struct

Alternative = list[dict[str, Any]]

MAX_DEPTH = 16  # Readers of Arrow and Parquet refuse deep nesting, in which each list counts twice.
MAX_FIELDS = 4096  # A few references that each use the next one twice spread into millions.
MAX_ALTERNATIVES = 256

# "number" stands for the numbers that are not integers.
_ALL_KINDS = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_KIND_OF_VALUE = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class _NoType(Exception):
    """No Arrow type holds all that this part of the schema allows."""


def parsed_type(schema: Any, disable_additional_properties: bool | None = None) -> ParsedType:
    return _Deriver(schema, disable_additional_properties).derive(schema, ())


class _Deriver:
    def __init__(self, root: Any, disable_additional_properties: bool | None) -> None:
        self._root = root
        self._closing = disable_additional_properties
        self._fields_left = MAX_FIELDS

    def derive(self, schema: Any, ancestors: tuple[frozenset[int], ...]) -> ParsedType:
        self._fields_left -= 1
        try:
            alternatives = [parts for parts in self._spread(schema, ()) if _kinds(parts) - {"null"}]
            kinds = {kind for parts in alternatives for kind in _kinds(parts)} - {"null"}
            if kinds not in ({"array"}, {"object"}):
                return _scalar_type(kinds, alternatives)
            identity = frozenset(id(part) for parts in alternatives for part in parts if _describes_children(part))
            if identity in ancestors or len(ancestors) >= MAX_DEPTH or self._fields_left <= 0:
                raise _NoType
            ancestors = (*ancestors, identity)
            if kinds == {"array"}:
                return List(self.derive({"anyOf": [_item_schema(parts) for parts in alternatives]}, ancestors))
            return self._object_type(alternatives, ancestors)
        except _NoType:
            return JsonText()

    def _spread(self, schema: Any, references: tuple[str, ...]) -> list[Alternative]:
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        factors = [self._spread(part, references) for part in schema.get("allOf", ())]
        if (reference := schema.get("$ref")) is not None:
            if reference in references:
                raise _NoType
            factors.insert(0, self._spread(self._resolve(reference), (*references, reference)))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                factors.append([parts for branch in schema[keyword] for parts in self._spread(branch, references)])
        alternatives = [[schema]]
        for factor in factors:
            if sum(len(left) + len(right) for left in alternatives[:1] for right in factor[:1]) > MAX_ALTERNATIVES:
                raise _NoType
            if len(alternatives) > 1 and len(alternatives) * len(factor) > MAX_ALTERNATIVES:
                raise _NoType
            alternatives = [left + right for left in alternatives for right in factor]
        if len(alternatives) > MAX_FIELDS:
            raise _NoType
        return alternatives

    def _resolve(self, reference: str) -> Any:
        base, _, pointer = reference.partition("#")
        if base not in ("", str(self._root.get("$id", "")).rstrip("#")) or pointer[:1] not in ("", "/"):
            raise _NoType
        target = self._root
        try:
            for step in unquote(pointer).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise _NoType from None
        return target

    def _object_type(self, alternatives: list[Alternative], ancestors: tuple[frozenset[int], ...]) -> ParsedType:
        names = [list(self._names(parts)) for parts in alternatives]
        if any(names) and all(map(self._is_closed, alternatives)):
            schemas: dict[str, list[Any]] = {}
            for parts, own_names in zip(alternatives, names, strict=True):
                for name in dict.fromkeys(own_names):
                    schemas.setdefault(name, []).append(_property_schema(parts, name))
            return Struct({name: self.derive({"anyOf": options}, ancestors) for name, options in schemas.items()})
        if any(part.get("properties") for parts in alternatives for part in parts):
            raise _NoType
        values = self.derive({"anyOf": [_value_schema(parts) for parts in alternatives]}, ancestors)
        if isinstance(values, JsonText):
            raise _NoType
        return Map(values)

    def _names(self, parts: Alternative, depth: int = 0) -> Iterator[str]:
        """The keys that an object's schemas name anywhere."""
        if depth > MAX_DEPTH:
            raise _NoType
        for part in parts:
            yield from part.get("properties", ())
        for part in parts:
            if isinstance(part.get("required"), list):
                yield from part["required"]
            conditionals = [part[keyword] for keyword in ("if", "then", "else") if keyword in part]
            for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                for name, needed in part.get(keyword, {}).items():
                    yield name
                    conditionals.append({"required": needed} if isinstance(needed, list) else needed)
            for conditional in conditionals:
                for branch in self._spread(conditional, ()):
                    yield from self._names(branch, depth + 1)

    def _is_closed(self, parts: Alternative) -> bool:
        """Whether an object can have only the keys that its schemas name."""
        if any("enum" in part or "const" in part for part in parts):
            return False
        if any(part.get("additionalProperties") is False and not part.get("patternProperties") for part in parts):
            return True
        if self._closing is False or any(part.get("patternProperties") for part in parts):
            return False
        if self._closing:
            return True
        opened = any(part.get(key) not in (None, False) for part in parts for key in _OPENING_KEYWORDS)
        return not opened and any("properties" in part for part in parts)


_OPENING_KEYWORDS = ("additionalProperties", "unevaluatedProperties")


def _describes_children(part: dict[str, Any]) -> bool:
    return not part.keys().isdisjoint(
        ("properties", "additionalProperties", "patternProperties", "items", "prefixItems")
    )


def _listed_values(part: dict[str, Any]) -> list[Any] | None:
    return [part["const"]] if "const" in part else part.get("enum")


def _kinds(parts: Alternative) -> frozenset[str]:
    kinds = _ALL_KINDS
    for part in parts:
        if "type" in part:
            named = {part["type"]} if isinstance(part["type"], str) else set(part["type"])
            kinds &= named | {"integer"} if "number" in named else named
        if (values := _listed_values(part)) is not None:
            kinds &= {_KIND_OF_VALUE.get(type(value)) or ("number" if value % 1 else "integer") for value in values}
    return kinds


def _scalar_type(kinds: set[str], alternatives: list[Alternative]) -> ParsedType:
    if kinds == {"boolean"}:
        return Boolean()
    if kinds == {"string"}:
        dates = all(any(part.get("format") == "date" for part in parts) for parts in alternatives)
        return Date() if dates else String()
    if kinds == {"integer"}:
        stated = [bound for parts in alternatives for bound in _stated_bounds(parts)]
        for span in (Integer.INT64, Integer.DECIMAL128):
            if all(span.start <= bound < span.stop for bound in stated):
                return Integer(wide=span is Integer.DECIMAL128)
    elif kinds and kinds <= {"integer", "number"}:
        return Number()
    raise _NoType


def _stated_bounds(parts: Alternative) -> Iterator[float]:
    """The extremes that a schema asks for in so many words. Without any, an integer is taken to fit 64 bits."""
    for part in parts:
        limits = [part.get("minimum"), part.get("maximum"), *(_listed_values(part) or ())]
        yield from (limit for limit in limits if isinstance(limit, int | float))
        for keyword, inwards in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
            if type(part.get(keyword)) in (int, float):
                yield part[keyword] + inwards


def _item_schema(parts: Alternative) -> dict[str, Any]:
    schemas = []
    for part in parts:
        if isinstance(part.get("items"), list):
            leading, rest = part["items"], part.get("additionalItems", True)
        else:
            leading, rest = part.get("prefixItems", []), part.get("items", True)
        has_rest = part.get("maxItems", math.inf) > len(leading)
        schemas.append({"anyOf": [*leading, rest if has_rest else False]})
    return {"allOf": schemas}


def _property_schema(parts: Alternative, name: str) -> dict[str, Any]:
    return {"allOf": [part["properties"][name] for part in parts if name in part.get("properties", ())]}


def _value_schema(parts: Alternative) -> dict[str, Any]:
    options = ([*part.get("patternProperties", {}).values(), part.get("additionalProperties", True)] for part in parts)
    return {"allOf": [{"anyOf": schemas} for schemas in options]}
