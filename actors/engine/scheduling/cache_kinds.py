"""The kinds of cache that layers keep (full, windowed or recurrent), and how much memory a sequence needs."""

from bisect import bisect_right
from dataclasses import dataclass

from ....kernels.batch import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class CacheKind:
    """The kind of a layer's cache: every token (the default), a sliding window, a chunk or a recurrent state.

    Layers of the same kind share their blocks, and so one block table.
    """

    window: int | None = None
    chunk: int | None = None
    recurrent: bool = False
    """Whether a block holds one sequence's recurrent state, whose size is fixed, in place of keys and values."""

    @property
    def is_full(self) -> bool:
        return not (self.window or self.chunk or self.recurrent)

    def first_visible(self, position: int) -> int:
        """Return the earliest position that the token at `position`, or any later one, attends to."""
        if self.chunk:
            return position - position % self.chunk
        return max(position + 1 - self.window, 0) if self.window else 0

    def most_blocks(self, length: int, step_tokens: int) -> int:
        """Return the most blocks that a sequence holds at once while it grows to `length`, `step_tokens` at a time."""
        if self.recurrent:
            return 1
        reach = self.window or self.chunk or length
        return min(blocks_for(length), blocks_for(reach + step_tokens) + 1)


@dataclass(frozen=True)
class PageLayout:
    """How the KV cache is divided into equal pages, each of which holds blocks of one kind at a time."""

    kinds: list[CacheKind]
    blocks_per_page: list[int]
    page_bytes: int

    def blocks_in_pages(self, first: int) -> dict[CacheKind, int]:
        """Return a block index for each cache kind, each in a page of its own, starting at page `first`."""
        return {
            kind: page * count
            for page, (kind, count) in enumerate(zip(self.kinds, self.blocks_per_page, strict=True), first)
        }

    def pages_for(self, length: int, step_tokens: int) -> int:
        """Return the pages that one sequence of `length` tokens needs. A window's blocks may start in mid-page."""
        pages = 0
        for kind, per_page in zip(self.kinds, self.blocks_per_page, strict=True):
            blocks = kind.most_blocks(length, step_tokens)
            pages += min(blocks, -(-blocks // per_page) + 1, -(-blocks_for(length) // per_page))
        return pages

    def bytes_for(self, length: int) -> int:
        """Return the most bytes that the blocks of a decoding sequence of `length` tokens take, not in whole pages."""
        kinds = zip(self.kinds, self.blocks_per_page, strict=True)
        return sum(kind.most_blocks(length, 1) * self.page_bytes // per_page for kind, per_page in kinds)

    def longest_sequence(self, pages: int, limit: int, step_tokens: int) -> int:
        return bisect_right(range(1, limit + 1), pages, key=lambda length: self.pages_for(length, step_tokens))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
