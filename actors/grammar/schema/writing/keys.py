"""Works out which keys an object may have besides its named properties, and the schemas of their values."""

from collections.abc import Sequence
from typing import NamedTuple

from .....params.structured import ConstraintError
from ...language.expressions import ANY_TEXT, Expression, choice, filtered, text
from ...language.regexes import Pattern
from ..reading.nodes import Node
from .arrays import few_values
from .builder import Builder
from .scalars import strings

# Overlapping patterns partition the keys into regions. Past this many, their overlaps are left to validation.
_MAX_REGIONS = 32


class Region(NamedTuple):
    """A set of object keys whose values must all satisfy the same schemas."""

    keys: Expression
    schemas: list[Node]


def allowed_keys(builder: Builder, nodes: Sequence[Node]) -> Expression:
    """Return the expression for the keys that `propertyNames` allows."""
    names = [node.property_names for node in nodes if node.property_names]
    if not names:
        return ANY_TEXT
    branches = builder.brancher.branches(names)
    for branch in branches:
        for node in branch.nodes:
            if node.quote:
                raise ConstraintError(f"a key cannot be a quote, at {node.place}; use an array of objects instead")
            for keyword in node.unenforced:
                builder.leave_unenforced(keyword, node.place)
    return choice(strings(builder, branch.nodes) for branch in branches)


def few_keys(builder: Builder, nodes: Sequence[Node]) -> list[str] | None:
    """Return the keys that `propertyNames` allows, or None if they are too many for masks to prevent duplicates."""
    names = [node.property_names for node in nodes if node.property_names]
    values = few_values(builder, names) if names else None
    return None if values is None else [value for value in values if isinstance(value, str)]


def unnamed_regions(
    builder: Builder, nodes: Sequence[Node], allowed: Expression, named: Sequence[str], closed: bool
) -> list[Region]:
    """Partition the `allowed` keys other than `named` by the `patternProperties` that they match.

    In a `closed` object, keys that match no pattern are left out.
    """
    patterns = list(dict.fromkeys(pattern for node in nodes for pattern in node.pattern_properties))
    place = nodes[0].place if nodes else "#"

    def keys(matched: Sequence[Pattern], unmatched: Sequence[Pattern]) -> Expression:
        excluded = [pattern.strings for pattern in unmatched if pattern.exact]
        return filtered([allowed, *(pattern.strings for pattern in matched)], [*excluded, *map(text, named)])

    cases: list[list[Pattern]] = [[]]
    for pattern in patterns:
        if len(cases) <= _MAX_REGIONS:
            cases += [[*case, pattern] for case in cases if not builder.is_empty(keys([*case, pattern], []), place)]
    if len(cases) <= _MAX_REGIONS and all(pattern.exact for pattern in patterns):
        regions = [
            Region(keys(case, [pattern for pattern in patterns if pattern not in case]), _schemas(nodes, case))
            for case in cases
        ]
    else:
        regions = [Region(keys([], patterns), _schemas(nodes, []))]
        for node in nodes:
            for pattern, schema in node.pattern_properties.items():
                builder.leave_unenforced("patternProperties", node.place)
                regions.append(Region(keys([pattern], []), [schema]))
    regions = [region for region in regions[closed:] if all(schema.types for schema in region.schemas)]
    if allowed is ANY_TEXT and not patterns:
        return regions
    return [region for region in regions if not builder.is_empty(region.keys, place)]


def _schemas(nodes: Sequence[Node], matched: list[Pattern]) -> list[Node]:
    schemas = []
    for node in nodes:
        own = [node.pattern_properties[pattern] for pattern in matched if pattern in node.pattern_properties]
        schemas += own or ([node.additional_properties] if node.additional_properties else [])
    return schemas
