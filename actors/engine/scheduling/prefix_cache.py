"""The prefix cache: a tree of cached token prefixes, with one node for each block of tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from ....kernels.batch import BLOCK_SIZE
from .block_pool import Block
from .cache_kinds import CacheKind, blocks_for

_content = attrgetter("tokens")


class PrefixNode:
    """One block of tokens in the prefix cache's tree. A node without a parent is a root."""

    __slots__ = ("blocks", "children", "parent", "snapshots", "tokens")

    def __init__(self, parent: "PrefixNode | None" = None, tokens: list[int] | None = None) -> None:
        self.parent = parent
        self.tokens = tokens or []
        self.children: list[PrefixNode] = []
        """The child nodes, sorted by their tokens so that bisection finds the best match."""
        self.blocks: dict[int, Block] = {}
        """The cache block of each kind. A sliding window's block may be evicted while the others stay usable."""
        self.snapshots: dict[tuple[int, ...], Block] = {}
        """Cached recurrent states, keyed by the tokens that lead to each from the end of this node."""

    def child(self, tokens: list[int]) -> "PrefixNode":
        """Find or add the child for `tokens`. Full blocks are shared; a partial one always gets a new node."""
        place = bisect_left(self.children, tokens, key=_content)
        if len(tokens) == BLOCK_SIZE and place < len(self.children) and self.children[place].tokens == tokens:
            return self.children[place]
        node = PrefixNode(self, tokens)
        insort(self.children, node, key=_content)
        return node

    def keep(self, block: Block, *, essential: bool) -> None:
        """Cache `block` at this node. Evicting an `essential` block removes the node and everything below it."""
        if known := self.blocks.get(block.kind):
            if known.users:
                return
            known.on_eviction = None
        self.blocks[block.kind] = block
        block.on_eviction = self.remove if essential else partial(self._lose, block.kind)

    def keep_snapshot(self, tokens: tuple[int, ...], state: Block) -> None:
        if tokens not in self.snapshots:
            self.snapshots[tokens] = state
            state.on_eviction = partial(self.snapshots.pop, tokens)

    def remove(self) -> None:
        for block in self.blocks.values():
            block.on_eviction = None
        self.blocks.clear()
        if self.parent is not None:
            siblings = self.parent.children
            del siblings[siblings.index(self, bisect_left(siblings, self.tokens, key=_content))]
            self.parent = None

    def _lose(self, kind: int) -> None:
        del self.blocks[kind]
        node = self
        while (parent := node.parent) is not None and not node.blocks and not node.children:
            node.remove()
            node = parent


@dataclass(slots=True)
class Hit:
    """A prefix cache hit: a cached prefix from which every layer can continue."""

    length: int
    path: list[PrefixNode]
    """The tree's nodes along the prefix. The last may match only in part."""
    snapshot: Block | None
    matched: int
    """How many tokens match the tree. More than `length` if a window's block or a recurrent state is missing."""


def lookup(root: PrefixNode, tokens: list[int], limit: int, kinds: list[CacheKind]) -> Hit:
    path, matched = _longest_match(root, tokens, limit)
    recurrent = any(kind.recurrent for kind in kinds)
    windows = [(index, kind) for index, kind in enumerate(kinds) if kind.window or kind.chunk]
    for length, snapshot in _resumable([root, *path], tokens, matched, recurrent):
        nodes = path[: blocks_for(length)]
        if all(
            index in node.blocks
            for index, kind in windows
            for node in nodes[kind.first_visible(length) // BLOCK_SIZE :]
        ):
            return Hit(length, nodes, snapshot, matched)
    return Hit(0, [], None, matched)


def common_length(first: list[int] | str, second: list[int] | str) -> int:
    if first == second:
        return len(first)
    shorter = min(len(first), len(second))
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)


def _longest_match(node: PrefixNode, tokens: list[int], limit: int) -> tuple[list[PrefixNode], int]:
    path: list[PrefixNode] = []
    length = 0
    while node.children and length < limit:
        wanted = tokens[length : min(length + BLOCK_SIZE, limit)]
        place = bisect_left(node.children, wanted, key=_content)
        neighbours = node.children[max(place - 1, 0) : place + 1]
        matches = [common_length(neighbour.tokens, wanted) for neighbour in neighbours]
        if matched := max(matches):
            node = neighbours[matches.index(matched)]
            path.append(node)
            length += matched
        if matched < BLOCK_SIZE:
            break
    return path, length


def _resumable(
    parents: list[PrefixNode], tokens: list[int], matched: int, recurrent: bool
) -> Iterator[tuple[int, Block | None]]:
    """Yield the prefix lengths to try to resume from, longest first, each with its recurrent state snapshot."""
    for depth in reversed(range(blocks_for(matched))):
        start, snapshots = depth * BLOCK_SIZE, parents[depth].snapshots
        end = min(start + BLOCK_SIZE, matched)
        if not recurrent:
            yield end, None
        elif snapshots:
            for length in range(end, start, -1):
                if snapshot := snapshots.get(tuple(tokens[start:length])):
                    yield length, snapshot
