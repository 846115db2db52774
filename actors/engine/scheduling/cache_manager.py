"""Allocates KV cache blocks to sequences, and shares cached prefixes between sequences.

A sequence shares the full blocks of its prefix and gets a copy of the block in which it branches off, so a prefix is
reused to the exact token however large the blocks are.
"""

from array import array
from collections.abc import Iterable
from itertools import chain

from ....kernels.batch import BLOCK_SIZE, NO_BLOCK
from .block_pool import Block, BlockPool
from .cache_kinds import PageLayout, blocks_for
from .prefix_cache import Hit, lookup
from .sequence import Allocation, Sequence
from .snapshots import plan_snapshots


class CacheManager:
    def __init__(self, layout: PageLayout, pages: int) -> None:
        self.kinds = layout.kinds
        self.pool = BlockPool(pages, layout.blocks_per_page)
        self._block_bytes = [layout.page_bytes // count for count in layout.blocks_per_page]
        self._paged = {index: kind for index, kind in enumerate(self.kinds) if not kind.recurrent}
        self._windows = {index: kind for index, kind in self._paged.items() if not kind.is_full}
        self.has_states = len(self._paged) < len(self.kinds)
        self._one_state = [int(kind.recurrent) for kind in self.kinds]
        self._copies: list[tuple[int, int, int]] = []

    def lookup(self, sequence: Sequence) -> Hit:
        hit = lookup(sequence.root, sequence.tokens, sequence.first_logit, self.kinds)
        while sequence.images and (image := sequence.images.unbroken(hit.length)):
            hit = lookup(sequence.root, sequence.tokens, image.start, self.kinds)
        return hit

    def admit(self, sequence: Sequence, hit: Hit, end: int, spare: int, queue: Iterable[Sequence]) -> bool:
        """Give a sequence its cached prefix `hit`, and blocks for its tokens up to `end`.

        Return False, with nothing allocated, unless that leaves `spare` free blocks for each block table. `queue` is
        the waiting sequences, which decide where snapshots of a recurrent state are kept.
        """
        whole = hit.length // BLOCK_SIZE
        passed = {index: kind.first_visible(hit.length) // BLOCK_SIZE for index, kind in self._paged.items()}
        shared = {index: [node.blocks[index] for node in hit.path[first:whole]] for index, first in passed.items()}
        branched = [node.blocks[index] for node in hit.path[whole:] for index in self._paged]
        held = [*(block for blocks in shared.values() for block in blocks), *filter(None, [hit.snapshot])]
        tables = {index: array("i", [NO_BLOCK] * first) for index, first in passed.items()}
        for index, blocks in shared.items():
            tables[index].extend(block.index for block in blocks)
        own = Allocation(tables, shared, hit.path[:whole], hit.length, len(sequence.tokens), source=hit.snapshot)
        if hit.snapshot and sequence.reused is not None and not hit.snapshot.users:
            own.state = hit.snapshot  # The sequence cached this state when it was preempted, and takes it back.
        else:
            own.origin = hit.snapshot
        for block in (*held, *branched):
            self.pool.hold(block)
        needed = self._missing(own, len(sequence.tokens), end)
        if fits := self.pool.surplus([count + spare * (index in tables) for index, count in enumerate(needed)]) >= 0:
            if own.state:
                own.state.evict()
            self._extend(own, needed)
            for block in branched:
                size = self._block_bytes[block.kind]
                self._copies.append((block.index * size, tables[block.kind][whole] * size, size))
            sequence.allocation, sequence.computed = own, hit.length
            if self.has_states:
                self._reserve_snapshots(own, plan_snapshots(sequence, hit, queue))
        for block in branched if fits else reversed([*held, *branched]):
            self.pool.release(block)
        return fits

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Allocate the blocks that a running sequence needs to compute up to `end`. Return whether they fit."""
        needed = self._missing(sequence.allocation, len(sequence.tokens), end)
        if fits := self.pool.surplus(needed) >= 0:
            self._extend(sequence.allocation, needed)
        return fits

    def take_copies(self) -> list[tuple[int, int, int]]:
        """Return and clear the (source, target, size) byte copies to make, in order, before the next step runs."""
        copies, self._copies = self._copies, []
        return copies

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that a step computed `count` more tokens of the sequence, and free blocks that left its windows."""
        own, start = sequence.allocation, sequence.computed
        sequence.computed = end = start + count
        # Decoded tokens enter the prefix cache a block at a time, so that most steps skip that work.
        if own.published < own.admitted or end // BLOCK_SIZE > own.published // BLOCK_SIZE:
            self._publish(sequence)
        if own.state is not None:
            own.source = own.snapshots.get(end, own.state)
            for position, snapshot in list(own.snapshots.items()):
                if start < position <= end:
                    _publish_state(sequence, position, snapshot)
                if position < end:
                    self.pool.release(own.snapshots.pop(position))
        for index, kind in self._windows.items():
            table, blocks = own.tables[index], own.blocks[index]
            for depth in range(len(table) - len(blocks), kind.first_visible(end) // BLOCK_SIZE):
                table[depth] = NO_BLOCK
                self.pool.release(blocks.pop(0))

    def release(self, sequence: Sequence) -> None:
        own = sequence.allocation
        self._publish(sequence)
        if own.state is not None:
            if own.source is own.state:
                _publish_state(sequence, sequence.computed, own.state)
            self.pool.release(own.state)
        # Release the last blocks first, so that they are evicted first: more sequences share the early ones.
        for blocks in (*own.blocks.values(), list(filter(None, [own.origin, *own.snapshots.values()]))):
            for block in reversed(blocks):
                self.pool.release(block)
        del sequence.allocation
        sequence.computed = 0

    def _missing(self, own: Allocation, length: int, end: int) -> list[int]:
        """Count the new blocks needed, by kind: for all `length` tokens, or only up to `end` for a window."""
        needed = [0] * len(self.kinds) if own.state else self._one_state[:]
        for index, table in own.tables.items():
            needed[index] = max(blocks_for(end if index in self._windows else length) - len(table), 0)
        return needed

    def _extend(self, own: Allocation, counts: list[int]) -> None:
        for blocks in self.pool.allocate(counts):
            for block in blocks:
                if block.kind in own.tables:
                    own.blocks[block.kind].append(block)
                    own.tables[block.kind].append(block.index)
                else:
                    own.state = block
        own.capacity = min(map(len, own.tables.values())) * BLOCK_SIZE

    def _reserve_snapshots(self, own: Allocation, positions: list[int]) -> None:
        """Allocate a state snapshot for each position while memory lasts. Snapshots only save work."""
        for position in positions:
            if self.pool.surplus(self._one_state) >= 0:
                [own.snapshots[position]] = chain.from_iterable(self.pool.allocate(self._one_state))

    def _publish(self, sequence: Sequence) -> None:
        """Add the sequence's computed tokens to the prefix cache, so that other sequences can reuse them."""
        own = sequence.allocation
        if sequence.computed <= own.published:
            return
        if len(own.nodes) > own.published // BLOCK_SIZE:
            own.nodes.pop().remove()
        for depth in range(len(own.nodes), blocks_for(sequence.computed)):
            tokens = sequence.tokens[depth * BLOCK_SIZE : min((depth + 1) * BLOCK_SIZE, sequence.computed)]
            node = (own.nodes[-1] if depth else sequence.root).child(tokens)
            for index, blocks in own.blocks.items():
                node.keep(blocks[depth - len(own.tables[index])], essential=index not in self._windows)
            own.nodes.append(node)
        own.published = sequence.computed


def _publish_state(sequence: Sequence, position: int, state: Block) -> None:
    depth = (position - 1) // BLOCK_SIZE
    parent = sequence.allocation.nodes[depth - 1] if depth else sequence.root
    parent.keep_snapshot(tuple(sequence.tokens[depth * BLOCK_SIZE : position]), state)
