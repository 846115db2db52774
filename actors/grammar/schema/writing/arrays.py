"""Builds the expression for the JSON arrays that a branch of a schema allows."""

from collections.abc import Sequence
from functools import cache

from ...language.expressions import EMPTY, NOTHING, Expression, choice, either, repeat, sequence
from ..logic.conjunctions import common_count
from ..logic.negation import negated
from ..reading.nodes import Count, Node, Scalar, typed
from .builder import Builder
from .scalars import listed_values
from .strings import literal

# Past these sizes, `uniqueItems` and `contains` are left to validation.
_MAX_UNIQUE_VALUES = 8
_MAX_COUNTING_STATES = 200


def arrays(builder: Builder, nodes: Sequence[Node]) -> Expression:
    return _Arrays(builder, nodes).texts()


class _Arrays:
    def __init__(self, builder: Builder, nodes: Sequence[Node]) -> None:
        self._builder, self._nodes = builder, nodes
        self._comma = builder.separators.comma
        self._count = common_count(node.item_count for node in nodes)
        self._prefix_length = max((len(node.prefix_items) for node in nodes), default=0)

    def texts(self) -> Expression:
        counting = [node for node in self._nodes if node.contains and node.contains_count != Count()]
        unique = [node for node in self._nodes if node.unique_items and self._count.high not in (0, 1)]
        may_be_empty = self._count.allows(0) and all(node.contains_count.low == 0 for node in counting)
        is_plain_set = unique and not counting and not self._prefix_length
        if is_plain_set and (values := few_values(self._builder, self._schemas(0))) is not None:
            items, unique = distinct(self._builder, list(map(literal, values)), self._count, self._nodes[0].place), []
        elif counting and self._counting_states(counting[0]) <= _MAX_COUNTING_STATES:
            items = self._counted(counting.pop(0))
        else:
            items = self._plain()
        for keyword, left in (("contains", counting), ("uniqueItems", unique)):
            for node in left:
                self._builder.leave_unenforced(keyword, node.place)
        return self._builder.separators.enclose("[]", items, may_be_empty)

    def _schemas(self, index: int) -> list[Node]:
        schemas = (node.prefix_items[index] if index < len(node.prefix_items) else node.items for node in self._nodes)
        return [schema for schema in schemas if schema]

    def _item(self, index: int, *more: Node) -> Expression:
        return self._builder.value([*self._schemas(index), *more], needed=index < self._count.low)

    def _plain(self) -> Expression:
        low, high = self._count
        if high is not None and high < max(low, 1):
            return NOTHING
        length = self._prefix_length if high is None else min(self._prefix_length, high)
        items = NOTHING
        if length != high:
            items = self._builder.separators.listed(self._item(length), low - length, high and high - length)
        for index in reversed(range(length)):
            ending = EMPTY if index + 1 >= low else NOTHING
            items = sequence(self._item(index), either(ending, sequence(self._comma, items)))
        return items

    def _counting_states(self, node: Node) -> int:
        return (self._last_distinct_index() + 1) * (max(node.contains_count.low, node.contains_count.high or 0) + 1)

    def _last_distinct_index(self) -> int:
        """Return the index from which all positions in the array have the same constraints."""
        return max(self._prefix_length, self._count.low, self._count.high or 0, 1)

    def _counted(self, node: Node) -> Expression:
        """Build the items of an array, tracking how many match `contains`.

        Without `maxContains`, a matching item may go uncounted, so no negation is needed.
        """
        assert node.contains
        wanted, hit = node.contains_count, [node.contains]
        miss = [] if wanted.high is None else [negated(node.contains, node.place, "maxContains")]
        last = self._last_distinct_index()

        @cache
        def rest(index: int, hits: int) -> Expression:
            ending = EMPTY if index and self._count.allows(index) and wanted.allows(hits) else NOTHING
            if index == self._count.high:
                return ending
            comma, following = self._comma if index else EMPTY, min(index + 1, last)
            counted = NOTHING
            if hits < (wanted.low if wanted.high is None else wanted.high):
                counted = sequence(comma, self._item(index, *hit), rest(following, hits + 1))
            uncounted = sequence(comma, self._item(index, *miss))
            if index == last:
                return sequence(repeat(uncounted), either(ending, counted))
            return either(ending, counted, sequence(uncounted, rest(following, hits)))

        return rest(0, 0)


def few_values(builder: Builder, nodes: Sequence[Node]) -> list[Scalar] | None:
    """Return the values that satisfy all of `nodes`, or None unless they are an enum small enough for `distinct`."""
    values: dict[tuple[str, Scalar], Scalar] = {}
    for branch in builder.brancher.branches(nodes):
        listed = listed_values(builder, branch.nodes)
        if listed is None or any(node.unenforced or node.quote for node in branch.nodes):
            return None
        values.update((typed(value), value) for value in listed)
    return list(values.values()) if len(values) <= _MAX_UNIQUE_VALUES else None


def distinct(builder: Builder, options: list[Expression], count: Count, place: str) -> Expression:
    """Build a comma-separated list of `options` in any order, without repeats, of a nonzero length within `count`."""
    builder.fuel.spend(2 ** len(options), place)

    @cache
    def rest(used: frozenset[Expression]) -> Expression:
        ending = EMPTY if used and count.allows(len(used)) else NOTHING
        if len(used) == count.high:
            return ending
        more = choice(sequence(option, rest(used | {option})) for option in options if option not in used)
        return either(ending, sequence(builder.separators.comma if used else EMPTY, more))

    return rest(frozenset())
