"""Expands a schema's logic into disjunctive normal form: alternative branches, each a conjunction of nodes."""

from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

from .....params.structured import ConstraintError
from ...limits import MAX_COMPILE_STEPS, Fuel
from ..reading.nodes import ANYTHING, Clause, Node, combined, only, synthetic
from .conjunctions import contradict, only_keys, unlisted_schemas
from .negation import failures, negated

# A clause that would give more branches than this is left to validation.
_MAX_BRANCHES = 128
# After this many steps, negations are left to validation too, which saves the remaining budget for plain keywords.
_NEGATION_STEPS = MAX_COMPILE_STEPS // 4
_MAX_OVERLAPPING_OPTIONS = 6


class Branch(NamedTuple):
    nodes: tuple[Node, ...] = ()
    """The nodes that a value must all satisfy. Their clauses are already expanded, and are to be ignored."""
    declaring: tuple[Node, ...] = ()
    """The nodes that the user wrote outside any `not`. Only these declare and evaluate properties and items."""

    def __and__(self, other: "Branch") -> "Branch":
        return Branch(
            tuple(dict.fromkeys(self.nodes + other.nodes)), tuple(dict.fromkeys(self.declaring + other.declaring))
        )


class Brancher:
    """Expands schemas into branches, the alternatives of their disjunctive normal form.

    The branches allow every valid value. A branch that also allows invalid ones has a node with `unenforced` keywords.
    """

    def __init__(self, fuel: Fuel) -> None:
        self._fuel = fuel
        self._expanded: dict[tuple[Node, bool], list[Branch]] = {}
        self._open: set[Node] = set()

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        branches = [Branch()]
        for node in nodes:
            branches = self._narrow(branches, self._expand(node, False), node.place, "allOf")
        return branches

    def _expand(self, node: Node, tracked: bool) -> list[Branch]:
        """Return the node's branches, cached.

        With `tracked`, the branches record which subschemas matched, for an `unevaluated*` keyword.
        """
        if node is ANYTHING:
            return [Branch()]
        if (node, tracked) not in self._expanded:
            if node in self._open:
                raise ConstraintError(f"the schema at {node.place} refers to itself for the same value, without end")
            self._open.add(node)
            self._expanded[node, tracked] = self._multiply_out(node, tracked)
            self._open.remove(node)
        return self._expanded[node, tracked]

    def _multiply_out(self, node: Node, tracked: bool) -> list[Branch]:
        asks = bool(node.unevaluated_items or node.unevaluated_properties)
        own = Branch() if node.is_blank else Branch((node,), () if node.synthetic else (node,))
        branches = [] if contradict([node]) else [own]
        # Apply negations last, when the other clauses can rule out most of their cases.
        for clause in sorted(node.clauses, key=lambda clause: clause.logic == "not"):
            branches = self._apply(branches, clause, node.place, tracked or asks)
        return [branch & _unevaluated(node, branch) for branch in branches] if asks else branches

    def _apply(self, branches: list[Branch], clause: Clause, place: str, tracked: bool) -> list[Branch]:
        logic, parts, keyword = clause
        if logic == "not":
            return self._exclude(branches, parts[0], place, keyword)
        options = [self._expand(part, tracked) for part in parts]
        if logic == "all":
            for option in options:
                branches = self._narrow(branches, option, place, keyword)
            return branches
        if logic == "any":
            union = self._overlaps(options, place, keyword) if tracked and keyword == "anyOf" else _flatten(options)
            return self._narrow(branches, union, place, keyword)
        exclusive = []
        for index, option in enumerate(options):
            chosen = self._narrow(branches, option, place, keyword)
            if self._fuel.spent + len(parts) * len(chosen) > _NEGATION_STEPS:
                chosen = _give_up(chosen, place, keyword)
            else:
                for other in parts[:index] + parts[index + 1 :]:
                    chosen = self._exclude(chosen, other, place, keyword)
            exclusive += chosen
        if len(exclusive) > max(_MAX_BRANCHES, sum(map(len, options))):
            return _give_up(self._narrow(branches, _flatten(options), place, keyword), place, keyword)
        return exclusive

    def _overlaps(self, options: list[list[Branch]], place: str, keyword: str) -> list[Branch]:
        """Return branches for every subset of `anyOf` options, since options that match together evaluate more."""
        if len(options) > _MAX_OVERLAPPING_OPTIONS:
            return _give_up(_flatten(options), place, keyword)
        union = []
        for size in range(1, len(options) + 1):
            for first, *others in combinations(options, size):
                for other in others:
                    first = self._narrow(first, other, place, keyword)
                union += first
        return union

    def _exclude(self, branches: list[Branch], node: Node, place: str, keyword: str) -> list[Branch]:
        """Return the branches, narrowed to the values that do not satisfy `node`."""
        if self._fuel.spent > _NEGATION_STEPS:
            return _give_up(branches, place, keyword)
        meeting = self._expand(node, False)
        apart, overlapping = _partition(
            branches, lambda branch: all(self._contradict(branch & other, place) for other in meeting)
        )
        if not overlapping:
            return apart
        ways = _flatten(self._expand(way, False) for way in failures(node, place, keyword))
        return apart + self._narrow(overlapping, [Branch(way.nodes) for way in ways], place, keyword)

    def _narrow(self, branches: list[Branch], options: list[Branch], place: str, keyword: str) -> list[Branch]:
        limit = max(_MAX_BRANCHES, len(branches), len(options))
        narrowed: dict[Branch, None] = {}
        for branch in branches:
            for option in options:
                for case in _split_by_faulty_key(branch & option):
                    if not self._contradict(case, place):
                        narrowed[case] = None
            if len(narrowed) > limit:
                return _give_up(branches, place, keyword)
        return list(narrowed)

    def _contradict(self, branch: Branch, place: str) -> bool:
        self._fuel.spend(1 + len(branch.nodes) // 8, place)
        return contradict(branch.nodes)


def _split_by_faulty_key(branch: Branch) -> list[Branch]:
    """Replace "some property is invalid" by one branch for each key, if the branch lists all of its keys."""
    vague = next((node for node in branch.nodes if node.breaks_members_of), None)
    if not vague or not vague.breaks_members_of or (keys := only_keys(branch.nodes)) is None:
        return [branch]
    others = tuple(node for node in branch.nodes if node is not vague)
    cases = []
    for key in keys:
        for schema in unlisted_schemas(vague.breaks_members_of, key):
            member = negated(schema, vague.place, vague.unenforced[0]) if schema.types else ANYTHING
            faulty = synthetic(vague.place, types=only("object"), required=[key], properties={key: member})
            cases.append(Branch((*others, faulty), branch.declaring))
    return cases


def _unevaluated(node: Node, branch: Branch) -> Branch:
    """Rewrite the node's `unevaluated*` keywords as `additionalProperties` and `items` for one branch."""
    if any(part.synthetic and part.unenforced for part in branch.nodes):
        return Branch((synthetic(node.place, unenforced=[_unevaluated_keyword(node)]),))
    rest = synthetic(node.place)
    inner = [part for part in branch.declaring if part is not node]
    if not any(part.additional_properties for part in branch.declaring) and not any(
        part.unevaluated_properties for part in inner
    ):
        rest.properties = {key: ANYTHING for part in branch.declaring for key in part.properties or ()}
        rest.pattern_properties = {
            pattern: ANYTHING for part in branch.declaring for pattern in part.pattern_properties
        }
        rest.additional_properties = node.unevaluated_properties
    if (
        node.unevaluated_items
        and not any(part.items for part in branch.declaring)
        and not any(part.unevaluated_items for part in inner)
    ):
        rest.prefix_items = [ANYTHING] * max(len(part.prefix_items) for part in branch.declaring)
        contained = [part.contains for part in branch.declaring if part.contains]
        rest.items = combined(node.place, "any", [node.unevaluated_items, *contained], "unevaluatedItems")
    return Branch((rest,))


def _unevaluated_keyword(node: Node) -> str:
    return "unevaluatedProperties" if node.unevaluated_properties else "unevaluatedItems"


def _give_up(branches: list[Branch], place: str, keyword: str) -> list[Branch]:
    note = Branch((synthetic(place, unenforced=[keyword]),))
    return [branch & note for branch in branches]


def _flatten(options: Iterable[list[Branch]]) -> list[Branch]:
    return [branch for option in options for branch in option]


def _partition(branches: list[Branch], test: Callable[[Branch], bool]) -> tuple[list[Branch], list[Branch]]:
    passed: list[Branch] = []
    failed: list[Branch] = []
    for branch in branches:
        (passed if test(branch) else failed).append(branch)
    return passed, failed
