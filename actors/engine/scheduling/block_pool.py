"""Who holds which block of the KV cache, and which prefixes the blocks hold.

Blocks form a tree of prefixes. A sequence shares the full blocks that it starts with, and gets a copy of the block
in which it branches off, so that a prefix is reused to the token however large the blocks are.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from operator import attrgetter

from ....kernels.batch import BLOCK_SIZE
from .block import Block
from .sequence import Sequence

_content = attrgetter("tokens")


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._unused = OrderedDict.fromkeys(map(Block, range(size)))  # The first is the next to be overwritten.
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return len(self._unused)

    def lookup(self, sequence: Sequence) -> tuple[list[Block], int]:
        """The blocks that hold a sequence's longest cached prefix, and its length. The last may match only in part."""
        path: list[Block] = []
        branches, length = sequence.root, 0
        while branches and length < sequence.first_logit:
            wanted = sequence.tokens[length : min(length + BLOCK_SIZE, sequence.first_logit)]
            place = bisect_left(branches, wanted, key=_content)
            neighbours = branches[max(place - 1, 0) : place + 1]
            matches = [common_length(block.tokens, wanted) for block in neighbours]
            if matched := max(matches):
                path.append(neighbours[matches.index(matched)])
                branches, length = path[-1].children, length + matched
            if matched < BLOCK_SIZE:
                break
        return path, length

    def admit(self, sequence: Sequence, path: list[Block], length: int, spare: int) -> bool:
        """Give a sequence its cached prefix and room for all its known tokens, if `spare` blocks remain after that."""
        shared = path[: length // BLOCK_SIZE]
        needed = blocks_for(len(sequence.tokens)) - sum(block.users > 0 for block in shared)
        if needed + spare > self.available:
            return False
        for block in shared:
            self._hold(sequence, block)
        self.reserve(sequence)
        if length % BLOCK_SIZE:
            self._copies.append((path[-1].index, sequence.blocks[len(shared)].index))
        sequence.computed = sequence.published = length
        return True

    def reserve(self, sequence: Sequence) -> bool:
        """Make room for all the known tokens of a sequence, if there is any."""
        needed = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if needed > self.available:
            return False
        for _ in range(needed):
            block = next(iter(self._unused))
            _unlink(block)
            block.children = []
            self._hold(sequence, block)
        return True

    def take_copies(self) -> list[tuple[int, int]]:
        """The copies that must be made, in this order, before the next step writes to the cache."""
        copies, self._copies = self._copies, []
        return copies

    def publish(self, sequence: Sequence) -> None:
        """Let others reuse all that a sequence has computed."""
        if sequence.computed <= sequence.published:
            return
        for depth in range(sequence.published // BLOCK_SIZE, blocks_for(sequence.computed)):
            block = sequence.blocks[depth]
            _unlink(block)
            block.tokens = sequence.tokens[depth * BLOCK_SIZE : min((depth + 1) * BLOCK_SIZE, sequence.computed)]
            block.siblings = sequence.blocks[depth - 1].children if depth else sequence.root
            insort(block.siblings, block, key=_content)
        sequence.published = sequence.computed

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for block in reversed(sequence.blocks):  # Leaves go first, since more sequences start as the trunk does.
            block.users -= 1
            if not block.users:
                self._unused[block] = None
                if block.siblings is None:
                    self._unused.move_to_end(block, last=False)
        sequence.blocks.clear()
        del sequence.block_table[:]
        sequence.computed = sequence.published = 0

    def _hold(self, sequence: Sequence, block: Block) -> None:
        if not block.users:
            del self._unused[block]
        block.users += 1
        sequence.blocks.append(block)
        sequence.block_table.append(block.index)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def common_length(first: list[int] | str, second: list[int] | str) -> int:
    if first == second:
        return len(first)
    shorter = min(len(first), len(second))
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)


def _unlink(block: Block) -> None:
    if block.siblings is not None:
        start = bisect_left(block.siblings, block.tokens, key=_content)
        del block.siblings[block.siblings.index(block, start)]
        block.siblings, block.tokens = None, []
