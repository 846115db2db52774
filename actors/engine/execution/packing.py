"""From the scheduler's chunks to the model's input."""

import numpy as np

from ....kernels.batch import NO_BLOCK, NO_STATE, Batch, Integers, StateBatch
from ..models.step import ModelInput
from ..scheduling.cache_manager import CacheManager
from ..scheduling.scheduler import Chunk
from ..scheduling.sequence import Sequence


def pack(chunks: list[Chunk], drafts: dict[Sequence, list[int]], cache: CacheManager) -> ModelInput:
    """Lay the chunks end to end, each with its draft. Their rows of logits come in the same order."""
    tokens: list[int] = []
    places: list[int] = []
    logit_rows: list[int] = []
    ends = [0]
    for sequence, count in chunks:
        first, draft = sequence.computed, drafts.get(sequence, [])
        tokens += sequence.tokens[first : first + count] + draft
        places += range(first, first + count + len(draft))
        logit_rows += range(len(tokens) - sequence.logits_in(count) - len(draft), len(tokens))
        ends.append(len(tokens))
    positions, starts = np.array(places, np.int64), np.array(ends, np.int64)
    batches = {
        kind: _states(chunks, starts) if kind.recurrent else _tables(chunks, index, positions, starts)
        for index, kind in enumerate(cache.kinds)
    }
    return ModelInput(
        np.array(tokens, np.int64), positions, np.array(logit_rows, np.int64), batches, cache.take_copies()
    )


def _tables(chunks: list[Chunk], kind: int, positions: Integers, starts: Integers) -> Batch:
    tables = [sequence.allocation.tables[kind] for sequence, _ in chunks]
    joined = np.full((len(tables), max(map(len, tables))), NO_BLOCK, np.int32)
    for row, table in enumerate(tables):
        joined[row, : len(table)] = table
    return Batch(positions, starts, joined)


def _states(chunks: list[Chunk], starts: Integers) -> StateBatch:
    """A chunk that ends at a snapshot leaves its state only there, and the next one starts from it."""
    sources, targets = np.full(len(chunks), NO_STATE), np.full(starts[-1], NO_STATE)
    for row, (sequence, count) in enumerate(chunks):
        own, first = sequence.allocation, sequence.computed
        if own.source is not None:
            sources[row] = own.source.index
        for position, state in [(first + count, own.state), *own.snapshots.items()]:
            if state is not None and first < position <= first + count:
                targets[starts[row] + position - first - 1] = state.index
    return StateBatch(starts, sources, targets)
