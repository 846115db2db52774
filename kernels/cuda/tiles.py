"""A step's attention, cut into tiles: some tokens against a span of one sequence's keys.

A long chunk fills wide tiles by itself. A short one, such as a sampled token and the forced ones after it, gets
narrow tiles, with its keys split into parts if the GPU would otherwise be idle. Short chunks that start with the
same blocks read those together, in wide tiles. A token with several parts has them merged afterwards.
No tile covers the blocks that a window has passed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..batch import BLOCK_SIZE, NO_BLOCK, Batch, Integers

FIELDS = FIRST, COUNT, TABLE, START, END, PART = range(6)
"""The tokens order[FIRST:][:COUNT] see keys START to END through the flattened block tables from TABLE on."""
WHOLE = -1
"""The PART of a tile that has all its tokens' keys."""

NARROW_TOKENS = 4
WIDE_TOKENS = 128
SHORT_CHUNK = 16
SHORTEST_PART = 4 * BLOCK_SIZE
FEWEST_SHARERS = 8
PREFIX_PARTS = 4


@dataclass(slots=True)
class Tiling:
    """A step's attention tiles, each a row of FIELDS, in a narrow and a wide list."""

    narrow: Integers
    wide: Integers
    order: Integers
    """The token indexes that tiles refer to: all the tokens, and then again the tokens that share each prefix."""
    part_starts: Integers
    """Token t's partial results are the rows from part_starts[t] up to part_starts[t + 1]."""


@dataclass(frozen=True, slots=True)
class Limits:
    """Upper bounds on the sizes of a step's `Tiling`: narrow tiles, wide tiles, entries of `order`, partial results."""

    narrow: int
    wide: int
    order: int
    parts: int

    @classmethod
    def of(cls, tokens: int, splits: int) -> "Limits":
        parts = tokens * (1 + PREFIX_PARTS) + splits * NARROW_TOKENS
        wide = tokens * PREFIX_PARTS // FEWEST_SHARERS if tokens >= FEWEST_SHARERS else 0
        return cls(tokens + splits, wide, 2 * tokens, parts)


def cut_into_tiles(batch: Batch, splits: int) -> Tiling:
    """Cut a batch's attention into tiles. Splitting keys to fill the GPU adds at most `splits` narrow tiles."""
    counts = np.diff(batch.starts)
    own = np.zeros((len(counts), len(FIELDS)), np.int64)
    own[:, FIRST], own[:, COUNT] = batch.starts[:-1], counts
    own[:, TABLE] = np.arange(len(counts)) * batch.block_tables.shape[1]
    passed = (batch.block_tables != NO_BLOCK).argmax(1)
    own[:, START] = passed * BLOCK_SIZE
    own[:, END] = batch.positions[batch.starts[1:] - 1] + 1
    short = counts <= SHORT_CHUNK

    order, prefixes = np.arange(len(batch.positions)), []
    for sharers, end in _shared_prefixes(batch, np.flatnonzero(short), passed[short]):
        owners, offsets = spread(counts[sharers])
        table, start = own[sharers[0], [TABLE, START]]
        prefix = np.array([[len(order), len(owners), table, start, end, 0]])
        prefixes.append(_split_keys(prefix, _span(end - start, PREFIX_PARTS)))
        order = np.concatenate([order, own[sharers[owners], FIRST] + offsets])
        own[sharers, START], own[sharers, PART] = end, len(prefixes[-1])

    keys = own[:, END] - own[:, START]
    span = _span(int(keys[short] @ -(-counts[short] // NARROW_TOKENS)), splits)
    parts = np.where(short, own[:, PART] - (-keys // span), 1)
    own[parts == 1, PART] = WHOLE
    return Tiling(
        narrow=_split_tokens(_split_keys(own[short], span), NARROW_TOKENS),
        wide=_split_tokens(np.concatenate([*prefixes, own[~short]]), WIDE_TOKENS),
        order=order,
        part_starts=np.concatenate([[0], np.repeat(parts * (parts > 1), counts).cumsum()]),
    )


def _shared_prefixes(batch: Batch, sequences: Integers, passed: Integers) -> Iterator[tuple[Integers, int]]:
    """Yield each group of sequences that share their first cache blocks, and the position where the prefix ends.

    `passed` counts each sequence's leading blocks that have left the attention window, which are skipped.
    """
    behind = batch.positions[batch.starts[sequences]] // BLOCK_SIZE
    own_roots = batch.block_tables[sequences, passed] + passed * 2**32
    roots, sizes = np.unique(own_roots, return_counts=True)
    for root in roots[sizes >= FEWEST_SHARERS]:
        members, depth = own_roots == root, int(root // 2**32)
        tables = batch.block_tables[sequences[members], depth:]
        trunk = np.sort(tables, axis=0)[len(tables) // 2]  # The median is the majority's block, if there is one.
        on_trunk = np.logical_and.accumulate(tables == trunk, axis=1)
        on_trunk &= depth + np.arange(tables.shape[1]) < behind[members, None]
        sharers = on_trunk.sum(0)
        blocks_read = np.where(sharers >= FEWEST_SHARERS, sharers * np.arange(1, len(sharers) + 1), 0)
        if blocks_read.any():
            last = int(blocks_read.argmax())
            yield sequences[members][on_trunk[:, last]], (depth + last + 1) * BLOCK_SIZE


def _span(keys: int, parts: int) -> int:
    return max(SHORTEST_PART, -(-keys // (parts * BLOCK_SIZE)) * BLOCK_SIZE)


def _split_keys(tiles: Integers, span: int) -> Integers:
    sources, steps = spread(-((tiles[:, START] - tiles[:, END]) // span))
    pieces = tiles[sources]
    pieces[:, START] += steps * span
    pieces[:, END] = np.minimum(pieces[:, END], pieces[:, START] + span)
    pieces[:, PART] += steps
    return pieces


def _split_tokens(tiles: Integers, size: int) -> Integers:
    sources, steps = spread(-(-tiles[:, COUNT] // size))
    pieces = tiles[sources]
    pieces[:, FIRST] += steps * size
    pieces[:, COUNT] = np.minimum(pieces[:, COUNT] - steps * size, size)
    return pieces


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """Return every pair (i, j) with j < counts[i], as an array of i and an array of j."""
    sources = np.repeat(np.arange(len(counts)), counts)
    return sources, np.arange(len(sources)) - (counts.cumsum() - counts)[sources]
