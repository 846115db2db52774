"""Negates a schema, by writing each way in which a value can fail it as a schema of its own."""

from collections.abc import Iterator
from typing import Any

from ..reading.nodes import ALL_TYPES, ANYTHING, NUMBERS, Bound, Clause, Count, Node, combined, never, only, synthetic


def failures(node: Node, place: str, keyword: str) -> list[Node]:
    """Return schemas whose union covers every value that fails `node`.

    A schema that may also cover valid values lists `keyword` as unenforced.
    """
    return list(_Negation(node, place, keyword).failures())


class _Negation:
    def __init__(self, node: Node, place: str, keyword: str) -> None:
        self._node, self._place, self._keyword = node, place, keyword

    def failures(self) -> Iterator[Node]:
        node = self._node
        if node.types != ALL_TYPES:
            yield self._way(ALL_TYPES - node.types)
        if node.values is not None:
            yield self._way(ALL_TYPES, banned_values=node.values)
        if node.unenforced:
            yield self._unknown(ALL_TYPES)
        yield from self._of_clauses()
        yield from self._of_number()
        yield from self._of_string()
        yield from self._of_array()
        yield from self._of_object()

    def _of_clauses(self) -> Iterator[Node]:
        for logic, parts, _ in self._node.clauses:
            if logic == "not":
                yield from parts
            elif logic == "all":
                yield from map(self._not, parts)
            else:
                yield self._all([self._not(part) for part in parts])
            if logic == "one":
                for index, part in enumerate(parts[:-1]):
                    yield self._all([part, combined(self._place, "any", parts[index + 1 :], self._keyword)])

    def _of_number(self) -> Iterator[Node]:
        for value, exclusive in self._node.minimums:
            yield self._way(NUMBERS, maximums=[Bound(value, not exclusive)])
        for value, exclusive in self._node.maximums:
            yield self._way(NUMBERS, minimums=[Bound(value, not exclusive)])
        if self._node.multiple_of is not None or self._node.number_pattern:
            yield self._unknown(NUMBERS)

    def _of_string(self) -> Iterator[Node]:
        node, strings = self._node, only("string")
        for length in _outside(node.length):
            yield self._way(strings, length=length)
        if node.pattern:
            yield self._way(strings, banned_pattern=node.pattern) if node.pattern.exact else self._unknown(strings)
        if node.quote:  # Masks can only tell that "not a quote" contradicts a quote.
            yield self._way(strings, quote=False, unenforced=[self._keyword])
        if node.format or node.number_in_string:
            yield self._unknown(strings)

    def _of_array(self) -> Iterator[Node]:
        node, arrays = self._node, only("array")
        for count in _outside(node.item_count):
            yield self._way(arrays, item_count=count)
        for index, item in enumerate(node.prefix_items):
            yield self._way(arrays, item_count=Count(index + 1), prefix_items=[ANYTHING] * index + [self._not(item)])
        if node.items and node.items is not ANYTHING:
            if not node.items.types:
                yield self._way(arrays, item_count=Count(len(node.prefix_items) + 1))
            else:
                yield self._unknown(arrays) if node.prefix_items else self._way(arrays, contains=self._not(node.items))
        if node.contains:
            for count in _outside(node.contains_count):
                yield self._way(arrays, contains=node.contains, contains_count=count)
        if node.unique_items or node.unevaluated_items:
            yield self._unknown(arrays)

    def _of_object(self) -> Iterator[Node]:
        node, objects = self._node, only("object")
        for count in _outside(node.property_count):
            yield self._way(objects, property_count=count)
        for key in node.required:
            yield self._way(objects, properties={key: never(self._place)})
        for key, member in (node.properties or {}).items():
            yield self._way(objects, required=[key], properties={key: self._not(member)})
        if node.pattern_properties or node.additional_properties not in (None, ANYTHING):
            # If the branch lists all its keys, `_split_by_faulty_key` replaces this node, and enforces the keyword.
            yield self._way(objects, breaks_members_of=node, unenforced=[self._keyword])
        if node.property_names or node.unevaluated_properties:
            yield self._unknown(objects)

    def _way(self, types: frozenset[str], **fields: Any) -> Node:
        return synthetic(self._place, types=types, **fields)

    def _unknown(self, types: frozenset[str]) -> Node:
        return self._way(types, unenforced=[self._keyword])

    def _not(self, node: Node) -> Node:
        return negated(node, self._place, self._keyword)

    def _all(self, nodes: list[Node]) -> Node:
        return self._way(ALL_TYPES, clauses=[Clause("all", nodes, self._keyword)])


def negated(node: Node, place: str, keyword: str) -> Node:
    """Return the negation of `node`. It is cached on the node, so a recursive schema gets a recursive negation."""
    if (node := node.canonical) is ANYTHING:
        return never(place)
    if node.negation is None:
        node.negation = combined(place, "not", [node], keyword)
    return node.negation


def _outside(count: Count) -> Iterator[Count]:
    if count.low:
        yield Count(0, count.low - 1)
    if count.high is not None:
        yield Count(count.high + 1)
