"""Packs the scheduler's chunks into the model's input."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import NO_BLOCK, NO_STATE, Batch, Integers, StateBatch
from ..models.step import NO_SLOT, AdapterInput, ImageInput, ModelInput
from ..scheduling.adapters import AdapterLimit
from ..scheduling.cache_manager import CacheManager
from ..scheduling.images import Image
from ..scheduling.scheduler import Chunk
from ..scheduling.sequence import Sequence


def pack(
    chunks: list[Chunk],
    drafts: dict[Sequence, list[int]],
    cache: CacheManager,
    adapters: AdapterLimit[Sequence] | None = None,
) -> ModelInput:
    """Concatenate the chunks' tokens, each followed by its draft tokens. Rows of logits come in the same order."""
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
    inputs = ModelInput(
        np.array(tokens, np.int64), positions, np.array(logit_rows, np.int64), batches, cache.take_copies()
    )
    if any(sequence.images for sequence, _ in chunks):
        _add_images(inputs, chunks, ends)
    if adapters:
        inputs.adapters = _adapters(chunks, starts, adapters)
    return inputs


def shown_images(sequence: Sequence, count: int) -> list[Image]:
    """Return the images that have tokens among the sequence's next `count`."""
    runs = sequence.images.within(sequence.computed, sequence.computed + count) if sequence.images else ()
    return [run.image for run in runs]


def _add_images(inputs: ModelInput, chunks: list[Chunk], starts: list[int]) -> None:
    places = inputs.positions
    positions, last_visible = np.repeat(places[:, None], 3, axis=1), places.copy()
    rows: list[int] = []
    features: list[Tensor] = []
    for (sequence, count), (top, bottom) in zip(chunks, pairwise(starts), strict=True):
        if (images := sequence.images) is None:
            continue
        first = sequence.computed
        if not (runs := list(images.within(first, first + count))):
            positions[top:bottom] -= images.lag(first)
            continue
        positions[top:bottom] = images.positions(first, first + bottom - top)
        for run in runs:
            start, end = max(run.start, first), min(run.end, first + count)
            assert run.image.features is not None
            features.append(run.image.features[run.first + start - run.start :][: end - start])
            rows += range(top + start - first, top + end - first)
            if images.two_way:
                last_visible[rows[start - end :]] = end - 1
    inputs.positions = positions[:, 0].copy() if (positions == positions[:, :1]).all() else positions
    if rows:
        inputs.images = ImageInput(np.array(rows, np.int64), torch.cat(features))
    if (last_visible > places).any():
        for kind, batch in inputs.batches.items():
            if isinstance(batch, Batch):
                inputs.batches[kind] = Batch(places, batch.starts, batch.block_tables, last_visible)


def _adapters(chunks: list[Chunk], starts: Integers, limit: AdapterLimit[Sequence]) -> AdapterInput:
    slots, new = limit.assign(sequence.adapter for sequence, _ in chunks if sequence.adapter)
    own = [slots[sequence.adapter.key] if sequence.adapter else NO_SLOT for sequence, _ in chunks]
    loads = {slots[adapter.key]: adapter.factors for adapter in new}
    return AdapterInput(np.repeat(own, np.diff(starts)), set(slots.values()), loads)


def _tables(chunks: list[Chunk], kind: int, positions: Integers, starts: Integers) -> Batch:
    tables = [sequence.allocation.tables[kind] for sequence, _ in chunks]
    joined = np.full((len(tables), max(map(len, tables))), NO_BLOCK, np.int32)
    for row, table in enumerate(tables):
        joined[row, : len(table)] = table
    return Batch(positions, starts, joined)


def _states(chunks: list[Chunk], starts: Integers) -> StateBatch:
    """Build the batch that tells recurrent layers where each sequence's state is read and written.

    A chunk that ends at a snapshot writes its state only there, and the next chunk starts from it.
    """
    sources, targets = np.full(len(chunks), NO_STATE), np.full(starts[-1], NO_STATE)
    for row, (sequence, count) in enumerate(chunks):
        own, first = sequence.allocation, sequence.computed
        if own.source is not None:
            sources[row] = own.source.index
        for position, state in [(first + count, own.state), *own.snapshots.items()]:
            if state is not None and first < position <= first + count:
                targets[starts[row] + position - first - 1] = state.index
    return StateBatch(starts, sources, targets)
