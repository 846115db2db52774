"""Queries on a conjunction of schema nodes, which all apply to one value: its types, enum, keys and contradictions."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from operator import and_

import jsonschema_rs

from ...language.regexes import Pattern
from ..reading.nodes import ALL_TYPES, ANYTHING, Count, Node, Scalar

# How many levels of nested required properties are searched for a contradiction.
_DEPTH = 3


def common_count(counts: Iterable[Count]) -> Count:
    return reduce(and_, counts, Count())


def common_types(nodes: Sequence[Node]) -> frozenset[str]:
    types = ALL_TYPES.intersection(*[node.types for node in nodes])
    return types - {"string"} if {True, False} <= {node.quote for node in nodes} else types


def common_values(nodes: Sequence[Node]) -> list[tuple[str, Scalar]] | None:
    """Return the values that every node's enum lists and no node bans, or None if no node has an enum."""
    enums = [node.values for node in nodes if node.values is not None]
    if not enums:
        return None
    types = common_types(nodes)
    return [
        value
        for value in min(enums, key=len)
        if value[0] in types
        and all(value in enum for enum in enums)
        and not any(value in node.banned_values for node in nodes)
    ]


def required_keys(nodes: Sequence[Node]) -> dict[str, None]:
    return {key: None for node in nodes for key in node.required}


def member_schemas(nodes: Iterable[Node], key: str) -> list[Node]:
    """Return the subschemas of `nodes` that apply to the property `key`."""
    schemas = []
    for node in nodes:
        if node.properties and key in node.properties:
            schemas.append(node.properties[key])
        if node.pattern_properties or node.additional_properties:
            schemas += unlisted_schemas(node, key)
    return schemas


def unlisted_schemas(node: Node, key: str) -> list[Node]:
    """Return the node's `patternProperties` or `additionalProperties` subschemas that apply to the property `key`."""
    matched = [schema for pattern, schema in node.pattern_properties.items() if finds(pattern, key)]
    if matched or not node.additional_properties or key in (node.properties or ()):
        return matched
    return [node.additional_properties]


def only_keys(nodes: Sequence[Node]) -> list[str] | None:
    """Return the only keys that an object may have, or None if no node forbids additional keys."""
    for node in nodes:
        if node.additional_properties and not node.additional_properties.types and not node.pattern_properties:
            return list(node.properties or ())
    return None


def contradict(nodes: Sequence[Node], depth: int = _DEPTH) -> bool:
    """Tell whether a quick check shows that no value satisfies all of `nodes`. False proves nothing."""
    if (values := common_values(nodes)) is not None:
        return not values
    types = common_types(nodes)
    if types == {"object"} and depth:
        return any(_exclude_each_other(member_schemas(nodes, key), depth - 1) for key in required_keys(nodes))
    return not types


def _exclude_each_other(schemas: list[Node], depth: int) -> bool:
    nodes = _unconditional(schemas)
    banned = [clause.nodes[0].canonical for node in nodes for clause in node.clauses if clause.logic == "not"]
    return any(node is ANYTHING or node in nodes for node in banned) or contradict(nodes, depth)


def _unconditional(schemas: list[Node]) -> list[Node]:
    """Return the schemas, plus every schema that they include through `allOf` and references."""
    nodes = [schema.canonical for schema in schemas]
    for node in nodes:
        nodes += [
            part for clause in node.clauses if clause.logic == "all" for part in clause.nodes if part not in nodes
        ]
    return nodes


def finds(pattern: Pattern, key: str) -> bool:
    return _pattern_validator(pattern.strict_source).is_valid(key)


@lru_cache(maxsize=256)
def _pattern_validator(source: str) -> jsonschema_rs.Validator:
    """Build a validator for a pattern. It is exact even for the regex features that masks cannot enforce."""
    return jsonschema_rs.validator_for({"pattern": source})
