"""What a layer keeps of a sequence, and so how much of the cache a sequence needs."""

from bisect import bisect_right
from dataclasses import dataclass

from ....kernels.batch import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class CacheKind:
    """Layers of one kind share their blocks, and so a block table. By default they keep every token."""

    window: int | None = None
    chunk: int | None = None
    recurrent: bool = False
    """A block is then the state of one sequence, whatever its length."""

    @property
    def is_full(self) -> bool:
        return not (self.window or self.chunk or self.recurrent)

    def first_visible(self, position: int) -> int:
        """The earliest token that the one at `position`, or any after it, attends to."""
        if self.chunk:
            return position - position % self.chunk
        return max(position + 1 - self.window, 0) if self.window else 0

    def most_blocks(self, length: int, step_tokens: int) -> int:
        """The most that a sequence holds at once on its way to `length` tokens."""
        if self.recurrent:
            return 1
        reach = self.window or self.chunk or length
        return min(blocks_for(length), blocks_for(reach + step_tokens) + 1)


@dataclass(frozen=True)
class PageLayout:
    """The cache is cut into equal pages, each of which holds blocks of one kind at a time."""

    kinds: list[CacheKind]
    blocks_per_page: list[int]
    page_bytes: int

    def blocks_in_pages(self, first: int) -> dict[CacheKind, int]:
        """A block of each kind, in a page of its own from the `first` on."""
        return {
            kind: page * count
            for page, (kind, count) in enumerate(zip(self.kinds, self.blocks_per_page, strict=True), first)
        }

    def pages_for(self, length: int, step_tokens: int) -> int:
        """Enough for one sequence. A window's blocks may start in the middle of a page."""
        pages = 0
        for kind, per_page in zip(self.kinds, self.blocks_per_page, strict=True):
            blocks = kind.most_blocks(length, step_tokens)
            pages += min(blocks, -(-blocks // per_page) + 1, -(-blocks_for(length) // per_page))
        return pages

    def bytes_for(self, length: int) -> int:
        """What one sequence among many holds as it generates."""
        kinds = zip(self.kinds, self.blocks_per_page, strict=True)
        return sum(kind.most_blocks(length, 1) * self.page_bytes // per_page for kind, per_page in kinds)

    def longest_sequence(self, pages: int, limit: int, step_tokens: int) -> int:
        return bisect_right(range(1, limit + 1), pages, key=lambda length: self.pages_for(length, step_tokens))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
