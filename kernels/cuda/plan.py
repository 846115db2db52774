"""All that the kernels read of a step, laid out in one array so that it reaches the device in one copy.

In a `fixed` plan, every offset, size and grid depends only on the number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..batch import Batch, Integers, StateBatch
from ..reference import Plan, StatePlan
from . import tuning
from .tiles import END, FIELDS, START, Limits, cut_into_tiles, spread

PIECE_TOKENS = 8
"""A convolution runs on pieces of its sequences at once. A piece must be at least as long as the history."""

_ALIGNMENT = 2
"""In int64s. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
_MOST_SPLITS = 256

Upload = Callable[[Integers], Tensor]


@dataclass(slots=True)
class CudaPlan(Plan):
    last_visible: Tensor
    narrow_tiles: Tensor
    wide_tiles: Tensor
    order: Tensor
    part_starts: Tensor
    block_tables: Tensor
    narrow_room: int
    wide_room: int
    parts: int
    is_fixed: bool
    """If so, the three before are limits, which a step seldom reaches."""
    length_class: int
    """Of the wide tiles. It is 0 in a fixed plan, since a graph cannot change its tile."""


@dataclass(slots=True)
class CudaStatePlan(StatePlan):
    sequences: Tensor
    """The start, the end and the source of each."""
    pieces: Tensor
    """For each, those three of its sequence, and its own first token."""
    targets: Tensor
    sequence_programs: int
    piece_programs: int


def lay_out(batch: Batch, upload: Upload, multiprocessors: int, *, fixed: bool) -> CudaPlan:
    splits = min(multiprocessors, _MOST_SPLITS)  # A layer may have just one KV head, and so one program for a tile.
    tiling, tokens = cut_into_tiles(batch, splits), len(batch.positions)
    if fixed:
        room = Limits.of(tokens, splits)
    else:
        room = Limits(len(tiling.narrow), len(tiling.wide), len(tiling.order), int(tiling.part_starts[-1]))
    keys = tiling.wide[:, END] - tiling.wide[:, START]
    length_class = 0 if fixed or not len(keys) else tuning.length_class(keys.mean())
    views = _upload_together(
        upload,
        (batch.positions, tokens),
        (batch.slots(), tokens),
        (batch.positions if batch.last_visible is None else batch.last_visible, tokens),
        (with_length(tiling.narrow), 1 + room.narrow * len(FIELDS)),
        (with_length(tiling.wide), 1 + room.wide * len(FIELDS)),
        (tiling.order, room.order),
        (tiling.part_starts, tokens + 1),
        (batch.block_tables.ravel(), batch.block_tables.size),  # Last, since its size varies.
    )
    return CudaPlan(batch, *views, room.narrow, room.wide, room.parts, fixed, length_class)  # type: ignore[arg-type, call-arg]


def fixed_size(tokens: int, table_entries: int) -> int:
    """Enough int64s for any fixed plan of at most so many tokens and entries in its block tables."""
    room = Limits.of(tokens, _MOST_SPLITS)
    return 4 * tokens + (room.narrow + room.wide) * len(FIELDS) + room.order + table_entries + 16 * _ALIGNMENT


def lay_out_states(batch: StateBatch, upload: Upload, *, fixed: bool) -> CudaStatePlan:
    tokens = len(batch.targets)
    sequences = np.column_stack([batch.starts[:-1], batch.starts[1:], batch.sources])
    owners, steps = spread(-(-np.diff(batch.starts) // PIECE_TOKENS))
    pieces = np.column_stack([sequences[owners], batch.starts[owners] + steps * PIECE_TOKENS])
    views = _upload_together(
        upload,
        *((with_length(rows), 1 + (tokens if fixed else len(rows)) * rows.shape[1]) for rows in (sequences, pieces)),
        (batch.targets, tokens),
    )
    programs = (min(tokens, tuning.FIXED_SCANS), tokens) if fixed else (len(sequences), len(pieces))
    return CudaStatePlan(batch, *views, *programs)  # type: ignore[arg-type, call-arg]


def fixed_state_size(tokens: int) -> int:
    """Enough int64s for any fixed plan of states, of at most so many tokens."""
    return 8 * tokens + 4 * _ALIGNMENT


def with_length(rows: Integers) -> Integers:
    """A list as kernels take it: the number of rows, then the rows."""
    return np.concatenate([[len(rows)], rows.ravel()])


def _upload_together(upload: Upload, *arrays_and_sizes: tuple[NDArray[Any], int]) -> list[Tensor]:
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for _, size in arrays_and_sizes)]).tolist()
    joined = np.zeros(starts.pop(), np.int64)
    for start, (array, size) in zip(starts, arrays_and_sizes, strict=True):
        joined[start : start + size][: len(array)] = array
    uploaded = upload(joined)
    return [uploaded[start : start + size] for start, (_, size) in zip(starts, arrays_and_sizes, strict=True)]
