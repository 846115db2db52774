"""Packs a step's batch metadata for the kernels into one array, so that it reaches the device in one copy.

In a `fixed` plan, which CUDA graphs use, every offset, size and grid depends only on the number of tokens.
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
"""The tokens in each of the pieces that a convolution runs in parallel. It must be at least the history's length."""

_ALIGNMENT = 2
"""The alignment of each array, in int64s. Triton recompiles for a pointer that is not a multiple of 16 bytes."""
_MOST_SPLITS = 256

Upload = Callable[[Integers], Tensor]


@dataclass(slots=True)
class CudaPlan(Plan):
    """The tiles, block tables and sizes that the attention kernels read for one step."""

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
    """If true, `narrow_room`, `wide_room` and `parts` are upper bounds, which a step seldom reaches."""
    length_class: int
    """The `tuning.length_class` of the wide tiles. It is 0 in a fixed plan, since a graph cannot change its tile."""


@dataclass(slots=True)
class CudaStatePlan(StatePlan):
    """The sequences and state slots that the recurrent layers' kernels read for one step."""

    sequences: Tensor
    """Each sequence's start, end and source state slot."""
    pieces: Tensor
    """For each piece of a convolution: its sequence's start, end and source state slot, and its own first token."""
    targets: Tensor
    sequence_programs: int
    piece_programs: int


def lay_out(batch: Batch, upload: Upload, multiprocessors: int, *, fixed: bool) -> CudaPlan:
    """Cut a batch's attention into tiles, and upload its plan in one copy. A `fixed` plan suits a CUDA graph."""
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
    """Return a buffer size, in int64s, that fits any fixed plan with at most these tokens and block table entries."""
    room = Limits.of(tokens, _MOST_SPLITS)
    return 4 * tokens + (room.narrow + room.wide) * len(FIELDS) + room.order + table_entries + 16 * _ALIGNMENT


def lay_out_states(batch: StateBatch, upload: Upload, *, fixed: bool) -> CudaStatePlan:
    """Build the recurrent layers' plan for a batch, and upload it in one copy. A `fixed` plan suits a CUDA graph."""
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
    """Return a buffer size, in int64s, that fits any fixed plan of recurrent layers with at most `tokens` tokens."""
    return 8 * tokens + 4 * _ALIGNMENT


def with_length(rows: Integers) -> Integers:
    """Flatten `rows` and prepend their number, which is the form in which the kernels read a list."""
    return np.concatenate([[len(rows)], rows.ravel()])


def _upload_together(upload: Upload, *arrays_and_sizes: tuple[NDArray[Any], int]) -> list[Tensor]:
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for _, size in arrays_and_sizes)]).tolist()
    joined = np.zeros(starts.pop(), np.int64)
    for start, (array, size) in zip(starts, arrays_and_sizes, strict=True):
        joined[start : start + size][: len(array)] = array
    uploaded = upload(joined)
    return [uploaded[start : start + size] for start, (_, size) in zip(starts, arrays_and_sizes, strict=True)]
