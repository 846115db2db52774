"""The KV cache's block allocator: which blocks are in use, and which is evicted next.

Blocks of different cache kinds differ in size. A page with no block in use can change its kind, so memory follows the
load: long texts take it for full attention, and many short ones for sliding windows or recurrent states.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable


class Page:
    """A fixed-size piece of the cache's memory, divided into blocks of one cache kind."""

    __slots__ = ("blocks", "held", "index", "released_at")

    def __init__(self, index: int) -> None:
        self.index = index
        self.blocks: list[Block] = []
        self.held = self.released_at = 0


class Block:
    __slots__ = ("index", "kind", "on_eviction", "page", "released_at", "users")

    def __init__(self, page: Page, kind: int, index: int) -> None:
        self.page, self.kind, self.index = page, kind, index
        self.users = self.released_at = 0
        self.on_eviction: Callable[[], object] | None = None
        """The callback that removes this block from the prefix cache. None while the block is not cached."""

    def evict(self) -> None:
        forget, self.on_eviction, self.released_at = self.on_eviction, None, 0
        if forget is not None:
            forget()


class BlockPool:
    """Allocates cache blocks: empty ones first, then the least recently released (LRU)."""

    def __init__(self, pages: int, blocks_per_page: list[int]) -> None:
        self.size = pages
        self._per_page = blocks_per_page
        self._idle = OrderedDict.fromkeys(map(Page, range(pages)))
        self._spare: list[OrderedDict[Block, None]] = [OrderedDict() for _ in blocks_per_page]
        """For each cache kind, the free blocks in pages that are partly in use."""
        self._clock = itertools.count(1)

    @property
    def available(self) -> int:
        return len(self._idle)

    def surplus(self, counts: list[int]) -> int:
        """Return how many pages would stay idle after allocating `counts` blocks. Negative if they do not fit."""
        kinds = zip(counts, self._spare, self._per_page, strict=True)
        return len(self._idle) + sum(min(len(spare) - count, 0) // per_page for count, spare, per_page in kinds)

    def allocate(self, counts: list[int]) -> list[list[Block]]:
        """Allocate `counts[kind]` blocks of each cache kind. The caller must have checked that they fit."""
        surplus = self.surplus(counts)
        taken: list[list[Block]] = [[] for _ in counts]
        for kind, (count, spare) in enumerate(zip(counts, self._spare, strict=True)):
            for _ in range(count):
                block = next(iter(spare), None)
                if block is None or (surplus and next(iter(self._idle)).released_at < block.released_at):
                    surplus -= block is not None
                    block = self._reformat(next(iter(self._idle)), kind)
                block.evict()
                self.hold(block)
                taken[kind].append(block)
        return taken

    def hold(self, block: Block) -> None:
        block.users += 1
        if block.users > 1:
            return
        page, spare = block.page, self._spare[block.kind]
        if not page.held:
            del self._idle[page]
            for each in page.blocks:
                spare[each] = None
                spare.move_to_end(each, last=bool(each.released_at))
        del spare[block]
        page.held += 1

    def release(self, block: Block) -> None:
        block.users -= 1
        if block.users:
            return
        page, spare = block.page, self._spare[block.kind]
        block.released_at = next(self._clock) if block.on_eviction else 0
        spare[block] = None
        spare.move_to_end(block, last=bool(block.released_at))
        page.held -= 1
        if not page.held:
            for each in page.blocks:
                del spare[each]
            page.released_at = max(each.released_at for each in page.blocks)
            self._idle[page] = None
            self._idle.move_to_end(page, last=bool(page.released_at))

    def evict_all(self) -> None:
        for page in self._idle:
            self._reformat(page, 0)

    def _reformat(self, page: Page, kind: int) -> Block:
        for block in page.blocks:
            block.evict()
        count = self._per_page[kind]
        page.blocks, page.released_at = [Block(page, kind, page.index * count + each) for each in range(count)], 0
        return page.blocks[0]
