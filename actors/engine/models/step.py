"""One forward pass: its inputs on the host (`ModelInput`), and its tensors on the device (`Step`)."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import Batch, Integers, StateBatch
from ....kernels.reference import Kernels
from ..scheduling.cache_kinds import CacheKind

NO_SLOT = -1


@dataclass(slots=True)
class ImageInput:
    """The image tokens of a step: their rows among its tokens, and their features from the vision tower."""

    rows: Integers
    features: Tensor
    """[rows, levels, width]: their embeddings, then what is added to them after each of the first layers."""


class Factors(NamedTuple):
    """A LoRA adapter's low-rank update of one weight matrix, which is b @ a."""

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank], already multiplied by the adapter's scale."""


@dataclass(slots=True)
class AdapterInput:
    slots: Integers
    """The slot of each token's adapter, or NO_SLOT."""
    active: set[int]
    loads: dict[int, dict[str, Factors]]
    """For each slot to fill before the step, the adapter's matrices by module name."""


@dataclass(slots=True)
class ModelInput:
    """The new tokens of several sequences, packed end to end."""

    tokens: Integers
    positions: Integers
    """Rotary positions, which may differ from the tokens' indices. With images they may be [tokens, 3], for M-RoPE."""
    logit_rows: Integers
    """The indices of the tokens that need logits, ascending."""
    batches: dict[CacheKind, Batch | StateBatch]
    """For each cache kind, the block tables or recurrent states of the step's sequences."""
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    """The (source, target, size) byte ranges of the cache to copy before the step."""
    images: ImageInput | None = None
    adapters: AdapterInput | None = None


class Workspace:
    """Reusable activation buffers with a row for each token. Each is allocated by the first step that uses it."""

    def __init__(self, kernels: Kernels, max_tokens: int) -> None:
        self._kernels, self._max_tokens = kernels, max_tokens
        self._buffers: dict[Hashable, Tensor] = {}

    def rows(self, count: int, name: str, width: int, dtype: torch.dtype) -> Tensor:
        if (key := (name, width, dtype)) not in self._buffers:
            self._buffers[key] = self._kernels.zeros((self._max_tokens, width), dtype)
        return self._buffers[key][:count]


@dataclass
class Step:
    kernels: Kernels
    workspace: Workspace
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor
    plans: dict[CacheKind, Any]
    inputs: ModelInput | None = None
    """The host's inputs. None in a step that is recorded as a CUDA graph, which must not depend on them."""
    carried: dict[str, Tensor] = field(default_factory=dict)
    """What passes from layer to layer: the residual stream, as "hidden", and whatever else a family needs."""
    _known: dict[Hashable, Tensor] = field(default_factory=dict)

    def operand(self, name: str, width: int) -> Tensor:
        """Return the named [tokens, width] buffer in the dtype of a matrix product's input."""
        return self._buffer(name, width, self.kernels.dtype)

    def result(self, name: str, width: int) -> Tensor:
        """Return the named [tokens, width] buffer in the dtype of a matrix product's output."""
        return self._buffer(name, width, self.kernels.sum_dtype)

    def of_positions(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `function(positions)`, computed once per step for all the layers that ask."""
        if function not in self._known:
            self._known[function] = function(self.positions)
        return self._known[function]

    def restarted(self) -> "Step":
        """Return a copy of the step as it was before any layer ran."""
        return replace(self, carried={}, _known={})

    def narrowed(self, kinds: set[CacheKind]) -> "Step":
        """Return the step reduced to the tokens that need logits, for layers that read only caches of these `kinds`."""
        step = self.restarted()
        step.positions = self.positions[self.logit_rows] if kinds else self.logit_rows  # Else only the count matters.
        step.plans = {kind: self.kernels.plan(self._logit_batch(kind)) for kind in kinds}
        for name, values in self.carried.items():
            step.carried[name] = step.result(f"narrowed {name}", values.shape[1])
            self.kernels.take_rows(values, self.logit_rows, step.carried[name])
        return step

    def _logit_batch(self, kind: CacheKind) -> Batch:
        assert self.inputs is not None
        batch, rows = self.inputs.batches[kind], self.inputs.logit_rows
        assert isinstance(batch, Batch)
        sequences, starts = np.unique(batch.sequence_of_tokens()[rows], return_index=True)
        last_visible = None if batch.last_visible is None else batch.last_visible[rows]
        return Batch(batch.positions[rows], np.append(starts, len(rows)), batch.block_tables[sequences], last_visible)

    def _buffer(self, name: str, width: int, dtype: torch.dtype) -> Tensor:
        # The layers share one view, since a backend caches derived data on the tensor object.
        if (view := self._known.get(key := (name, width, dtype))) is None:
            view = self._known[key] = self.workspace.rows(len(self.positions), *key)
        return view
