"""Caches token masks on the GPU, so that a step uploads only a row index for each sample."""

from collections.abc import Callable, Hashable
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....kernels.batch import mask_words
from ....kernels.reference import Kernels
from ....params.structured import ConstraintError
from ...grammar.constraint import Constraint
from ...grammar.matcher import MatcherCursor, compute_masks
from ...grammar.table import TableCursor
from ..requests.reasoning_parser import Phase
from ..requests.sample import Sample

KEPT_MASKS = 4096
_ALL_TOKENS = 0
"""The index of the mask that allows every token, for samples without a constraint."""


class DeviceMasks:
    """A store of token masks on the GPU.

    A precomputed table's mask is uploaded when a sample first needs it. A grammar matcher's mask is new at each step,
    and takes a scratch row.
    """

    def __init__(self, kernels: Kernels, vocab_size: int, max_rows: int) -> None:
        self._kernels = kernels
        self._new_masks = np.empty((max_rows, mask_words(vocab_size)), np.uint32)
        self._first_kept = self._next_kept = 1 + max_rows
        self._store = kernels.zeros((_store_rows(max_rows), mask_words(vocab_size)), torch.int32).fill_(-1)
        self._places: WeakKeyDictionary[Constraint, dict[Hashable, int]] = WeakKeyDictionary()

    def gather(self, rows: list[Sample | None], fill: Callable[[Sample, NDArray[np.uint32]], None]) -> Tensor:
        if self._next_kept + len(rows) > len(self._store):  # Start over; masks in use are uploaded again.
            self._next_kept = self._first_kept
            self._places.clear()
        places, targets = np.full(len(rows), _ALL_TOKENS), list[int]()
        masked = {
            row: each.structured for row, each in enumerate(rows) if each and each.constrained and each.structured
        }
        compute_masks([state.cursor for state in masked.values() if type(state.cursor) is MatcherCursor])
        for row, state in masked.items():
            sample = cast(Sample, rows[row])
            key = _key(sample)
            known = {} if key is None else self._places.setdefault(state.constraint, {})
            if key in known:
                places[row] = known[key]
                continue
            fill(sample, self._new_masks[len(targets)])
            if key is None or not sample.active:
                targets.append(1 + row)
            else:
                targets.append(known.setdefault(key, self._next_kept))
                self._next_kept += 1
            places[row] = targets[-1]
        if targets:
            new_masks = self._kernels.upload(self._new_masks[: len(targets)].view(np.int32))
            self._store.index_copy_(0, self._kernels.upload(np.array(targets)), new_masks)
        return self._store.index_select(0, self._kernels.upload(places))


def store_bytes(vocab_size: int, max_rows: int) -> int:
    """Return the device memory that `DeviceMasks` needs, including one step's uploaded and gathered masks."""
    return 4 * mask_words(vocab_size) * (_store_rows(max_rows) + 2 * max_rows)


def _store_rows(max_rows: int) -> int:
    return 1 + 2 * max_rows + KEPT_MASKS


def _key(sample: Sample) -> Hashable:
    """Return the key of a sample's mask within its constraint, or None if the mask is not worth caching."""
    cursor = sample.structured and sample.structured.cursor
    if not isinstance(cursor, TableCursor) or sample.phase is not Phase.ANSWERING:
        return None
    try:
        return cursor.mask_row, sample.request.ends if cursor.can_end() else None
    except ConstraintError:  # Filling the mask raises it again, and that fails the sample.
        return None
