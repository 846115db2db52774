"""All that the kernels read of a step, laid out in one array so that it reaches the device in one copy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..batch import Batch, Integers
from ..reference import Plan
from .tiles import FIELDS, Limits, cut_into_tiles

_ALIGNMENT = 2
"""In int64s. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
_FIXED_NARROW_PROGRAMS = 64
_FIXED_WIDE_PROGRAMS = 16


@dataclass(slots=True)
class CudaPlan(Plan):
    narrow_tiles: Tensor
    wide_tiles: Tensor
    order: Tensor
    part_starts: Tensor
    block_tables: Tensor
    narrow_programs: int
    wide_programs: int
    parts: int


def lay_out(batch: Batch, upload: Callable[[Integers], Tensor], *, fixed: bool) -> CudaPlan:
    """In a `fixed` plan, every offset and size depends only on the numbers of tokens and of logit rows."""
    tiling, tokens = cut_into_tiles(batch), len(batch.tokens)
    if fixed:
        room = Limits.of(tokens)
        programs = max(tokens, _FIXED_NARROW_PROGRAMS), min(room.wide, _FIXED_WIDE_PROGRAMS)
    else:
        room = Limits(len(tiling.narrow), len(tiling.wide), len(tiling.order), int(tiling.part_starts[-1]))
        programs = room.narrow, room.wide
    pieces: list[tuple[NDArray[Any], int]] = [
        *((array, len(array)) for array in (batch.tokens, batch.positions, batch.slots(), batch.logit_rows)),
        (with_length(tiling.narrow), 1 + room.narrow * len(FIELDS)),
        (with_length(tiling.wide), 1 + room.wide * len(FIELDS)),
        (tiling.order, room.order),
        (tiling.part_starts, tokens + 1),
        (batch.block_tables.ravel(), batch.block_tables.size),  # Last, since its size varies.
    ]
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for _, size in pieces)]).tolist()
    joined = np.zeros(starts.pop(), np.int64)
    for start, (array, size) in zip(starts, pieces, strict=True):
        joined[start : start + size][: len(array)] = array
    uploaded = upload(joined)
    views = [uploaded[start : start + size] for start, (_, size) in zip(starts, pieces, strict=True)]
    return CudaPlan(batch, *views, *programs, room.parts)  # type: ignore[arg-type, call-arg]


def fixed_size(tokens: int, table_entries: int) -> int:
    """Enough int64s for any fixed plan of at most so many tokens and entries in its block tables."""
    room = Limits.of(tokens)
    return 5 * tokens + (room.narrow + room.wide) * len(FIELDS) + room.order + table_entries + 16 * _ALIGNMENT


def with_length(rows: Integers) -> Integers:
    """A list as kernels take it: the number of rows, then the rows."""
    return np.concatenate([[len(rows)], rows.ravel()])
