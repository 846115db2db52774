"""Builds the expression for the JSON objects that a branch allows: its named properties in order, and any others."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ...language.expressions import ANY_TEXT, EMPTY, NOTHING, Expression, choice, either, optional, repeat, sequence
from ..logic.branches import Branch
from ..logic.conjunctions import common_count, member_schemas, required_keys
from ..reading.nodes import Count, Node
from .arrays import distinct
from .builder import Builder
from .keys import allowed_keys, few_keys, unnamed_regions
from .separators import Separators
from .strings import literal, quoted

# Past this many members, `minProperties` and `maxProperties` are left to validation.
_MAX_COUNTED_MEMBERS = 60


class _Member(NamedTuple):
    texts: Expression
    required: bool


def objects(builder: Builder, branch: Branch, sibling_keys: Mapping[str, list[Node]]) -> Expression:
    """Build the expression for the JSON objects that `branch` allows.

    `sibling_keys` maps each key that any branch of the schema names to the schemas that it has there.
    """
    nodes, separators = branch.nodes, builder.separators
    closed = _is_closed(builder.close_objects, branch)
    required = required_keys(nodes)
    allowed = allowed_keys(builder, nodes)
    own_keys = _named_keys(branch)
    named = list(own_keys | dict.fromkeys(sibling_keys)) if closed else list(own_keys)
    named = _ordered(named, branch)
    builder.fuel.spend(len(named), nodes[0].place if nodes else "#")

    by_key = {}
    for key in named:
        schemas = member_schemas(nodes, key)
        if allowed is not ANY_TEXT and not builder.derivatives.matches(allowed, key):
            value = NOTHING
        elif key in own_keys or not sibling_keys[key]:
            value = builder.value(schemas, needed=key in required)
        else:
            value = choice(builder.value([*schemas, elsewhere]) for elsewhere in sibling_keys[key])
        if value is not NOTHING:
            by_key[key] = _Member(sequence(literal(key), separators.colon, value), key in required)
        elif key in required:
            return NOTHING
    members = list(by_key.values())
    regions = unnamed_regions(builder, nodes, allowed, named, closed)
    other = choice(sequence(quoted(keys), separators.colon, builder.value(schemas)) for keys, schemas in regions)

    count = common_count(node.property_count for node in nodes)
    may_be_empty = not required and count.allows(0)
    if not named and not closed and (keys := few_keys(builder, nodes)) is not None:
        options = [sequence(literal(key), separators.colon, builder.value(member_schemas(nodes, key))) for key in keys]
        return separators.enclose("{}", distinct(builder, options, count, nodes[0].place), may_be_empty)
    fits_anyway = count.low <= max(len(required), 1) and (
        count.high is None or (other is NOTHING and len(members) <= count.high)
    )
    if not fits_anyway and len(members) <= _MAX_COUNTED_MEMBERS:
        return separators.enclose("{}", _counted(separators, members, other, count), may_be_empty)
    for node in () if fits_anyway else nodes:
        for keyword, bound in zip(("minProperties", "maxProperties"), node.property_count, strict=True):
            if bound:
                builder.leave_unenforced(keyword, node.place)
    if count.high == 0:
        return separators.enclose("{}", NOTHING, may_be_empty)
    as_standard = builder.close_objects is False
    orders = [members]
    # A required key that is not in `properties` has no defined position, so it may also come first.
    if as_standard and (undeclared := required.keys() - _declared_keys(branch)):
        orders.append([by_key[key] for key in sorted(by_key, key=lambda key: key not in undeclared)])
    contents = choice(_in_order(separators, _with_others(separators, order, other, as_standard))[0] for order in orders)
    return separators.enclose("{}", contents, may_be_empty)


def _is_closed(close_objects: bool | None, branch: Branch) -> bool:
    if close_objects is not None:
        return close_objects
    return any(node.properties is not None for node in branch.declaring) and not any(
        node.additional_properties or node.pattern_properties or node.unevaluated_properties
        for node in branch.declaring
    )


def _declared_keys(branch: Branch) -> dict[str, None]:
    return {key: None for node in branch.declaring for key in node.properties or ()}


def _named_keys(branch: Branch) -> dict[str, None]:
    mentioned = {key: None for node in branch.nodes for key in (*node.required, *(node.properties or ()))}
    return _declared_keys(branch) | mentioned


def _ordered(keys: list[str], branch: Branch) -> list[str]:
    """Move the keys listed in Gemini's `propertyOrdering` to the front."""
    known = set(keys)
    first = [key for node in branch.declaring for key in node.property_order if key in known]
    return list(dict.fromkeys([*first, *keys]))


def _with_others(separators: Separators, members: list[_Member], other: Expression, anywhere: bool) -> list[_Member]:
    """Allow `other`, the undeclared properties, between the members.

    Unless `anywhere`, they may only follow the last required member, or a model might never reach that member.
    """
    split = 0 if anywhere else max((index + 1 for index, member in enumerate(members) if member.required), default=0)
    trailing = repeat(sequence(separators.comma, other))
    followed = [_Member(sequence(texts, trailing), required) for texts, required in members[split:]]
    return [*members[:split], _Member(sequence(other, trailing), required=False), *followed]


def _in_order(separators: Separators, members: Sequence[_Member]) -> tuple[Expression, Expression]:
    """Build the members in order, both as an object's non-empty start and as they follow an earlier member.

    Splitting the list in halves keeps the expression shallow and small, however many members are optional.
    """
    if len(members) == 1:
        texts, required = members[0]
        following = sequence(separators.comma, texts)
        return texts, following if required else optional(following)
    half = len(members) // 2
    left_starting, left_following = _in_order(separators, members[:half])
    right_starting, right_following = _in_order(separators, members[half:])
    starting = either(sequence(left_starting, right_following), right_starting if left_following.nullable else NOTHING)
    return starting, sequence(left_following, right_following)


def _counted(separators: Separators, members: Sequence[_Member], other: Expression, count: Count) -> Expression:
    """Build an object's members, at least one, with their number within `count` (`minProperties`, `maxProperties`)."""

    @cache
    def rest(index: int, written: int) -> Expression:
        if count.high is not None and written > count.high:
            return NOTHING
        if index == len(members):
            low, high = max(count.low - written, 0), None if count.high is None else count.high - written
            if high is not None and high < low:
                return NOTHING
            return (
                repeat(sequence(separators.comma, other), low, high) if written else separators.listed(other, low, high)
            )
        texts, required = members[index]
        # Without a maximum, all counts that have reached the minimum are alike.
        more = min(written + 1, count.low) if count.high is None else written + 1
        present = sequence(separators.comma if written else EMPTY, texts, rest(index + 1, more))
        return present if required else either(present, rest(index + 1, written))

    return rest(0, 0)
