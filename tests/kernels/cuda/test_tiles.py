"""However a step is cut into tiles, each token meets each of its keys once."""

import numpy as np
import pytest

from rayform.kernels.batch import BLOCK_SIZE, NO_BLOCK, Batch
from rayform.kernels.cuda.plan import fixed_size, lay_out
from rayform.kernels.cuda.tiles import COUNT, END, NARROW_TOKENS, START, WHOLE, WIDE_TOKENS, Limits, cut_into_tiles

SPLITS = 108


def batch_of(chunks, window=None):
    """From (shared blocks, cached tokens, new tokens)."""
    width = max(cached + new for _, cached, new in chunks) // BLOCK_SIZE + 1
    tables = 10**4 + np.arange(len(chunks) * width, dtype=np.int32).reshape(-1, width)
    for table, (shared, cached, _) in zip(tables, chunks, strict=True):
        table[: len(shared)] = shared
        if window:
            table[: max(0, cached + 1 - window) // BLOCK_SIZE] = NO_BLOCK
    positions = np.concatenate([np.arange(cached, cached + new) for _, cached, new in chunks])
    starts = np.cumsum([0, *(new for _, _, new in chunks)])
    return Batch(positions, starts, tables)


def random_batch(rng):
    chunks, longest = [], rng.choice([2, 8, 40])
    for _ in range(rng.choice([1, 3, 9, 60, 200])):
        shared = 100 * rng.integers(3) + np.arange(rng.choice([0, 1, longest, longest]))
        new = rng.choice([1, 2, 7, 16, 17, 300], p=[0.7, 0.1, 0.05, 0.05, 0.05, 0.05])
        chunks.append((shared, len(shared) * BLOCK_SIZE + rng.integers(rng.choice([3, 200, 3000])), new))
    return batch_of(chunks, rng.choice([0, 0, 128, 1000]))


@pytest.mark.parametrize("seed", range(40))
def test_tiles_cover_each_token_once_and_keep_to_their_limits(seed):
    batch = random_batch(np.random.default_rng(seed))
    tiling, tables, sequences = cut_into_tiles(batch, SPLITS), batch.block_tables, batch.sequence_of_tokens()
    spans = [[] for _ in batch.positions]
    for tiles, most_tokens in ((tiling.narrow, NARROW_TOKENS), (tiling.wide, WIDE_TOKENS)):
        for first, count, table, start, end, part in tiles.tolist():
            assert 0 < count <= most_tokens and start % BLOCK_SIZE == 0
            blocks = slice(start // BLOCK_SIZE, -(-end // BLOCK_SIZE))
            for token in tiling.order[first : first + count]:
                assert (tables.ravel()[table:][blocks] == tables[sequences[token], blocks]).all()
                spans[token].append((start, end, part))
    firsts = (tables == NO_BLOCK).sum(1)[sequences] * BLOCK_SIZE
    for own, first, position, part_count in zip(
        spans, firsts, batch.positions, np.diff(tiling.part_starts), strict=True
    ):
        starts, ends, parts = zip(*sorted(own), strict=True)
        assert starts == (first, *ends[:-1]) and ends[-1] > position
        assert parts == (tuple(range(part_count)) or (WHOLE,))

    limits = Limits.of(len(batch.positions), SPLITS)
    assert len(tiling.narrow) <= limits.narrow and len(tiling.wide) <= limits.wide
    assert len(tiling.order) <= limits.order and tiling.part_starts[-1] <= limits.parts
    uploads = []
    lay_out(batch, lambda array: uploads.append(array) or array, SPLITS, fixed=True)
    assert len(uploads) == 1 and len(uploads[0]) <= fixed_size(len(batch.positions), tables.size)


def test_a_shared_prefix_is_read_once_although_one_sequence_leaves_it_early():
    prefix = np.arange(4)
    tiling = cut_into_tiles(batch_of([(prefix[:1], 270, 1), *[(prefix, 270, 1)] * 20]), SPLITS)
    assert tiling.wide[:, [COUNT, START, END]].tolist() == [[20, 0, 256]]
    assert sorted(tiling.narrow[:, END] - tiling.narrow[:, START]) == [15] * 21 + [256]


def test_what_a_window_has_left_of_a_shared_prefix_is_read_once():
    tiling = cut_into_tiles(batch_of([(np.arange(4), 270, 1)] * 20, window=128), SPLITS)
    assert tiling.wide[:, [COUNT, START, END]].tolist() == [[20, 128, 256]]


@pytest.mark.parametrize("splits", [32, 64, 128])
def test_a_long_context_is_split_only_while_there_are_few_sequences(splits):
    assert len(cut_into_tiles(batch_of([([], 32767, 1)]), splits).narrow) == splits
    assert len(cut_into_tiles(batch_of([([], 2000, 1)] * 256), splits).narrow) == 256
