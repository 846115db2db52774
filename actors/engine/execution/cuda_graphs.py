"""Small steps as CUDA graphs, since launching their kernels one by one takes longer than running them.

There is a graph for each of several numbers of tokens, and a step is padded to the next. It may hold any mix of
sampled tokens, forced tokens and prompts: under a constraint, few steps have exactly one token for each sequence.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import Batch
from ....kernels.cuda.backend import CudaKernels
from ....kernels.cuda.plan import fixed_size
from ....params.errors import first_line
from ..models.model import Model
from .ranks import Ranks

logger = logging.getLogger("rayform")

SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 1025, 64))
TOLERANCE = 0.01
"""A replay runs the very kernels that were launched, so only the order of a sum across ranks may differ."""


class Recorder:
    """Its graphs share their memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, launch: Callable[[], Any]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream if recording fails. The mode lets NCCL's own threads go on.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
        ):
            launch()
        return graph.replay


class CudaGraphs:
    """For a model that returns its states in a buffer of its own. The caches' last block takes the padding."""

    def __init__(
        self, model: Model, kernels: CudaKernels, caches: list[Tensor], max_sequences: int, max_blocks: int
    ) -> None:
        self._model, self._kernels, self._caches, self._max_logits = model, kernels, caches, max_sequences
        self._spare_block = len(caches[0]) - 1
        size = fixed_size(SIZES[-1], (max_sequences + 1) * max_blocks)
        self._buffer = torch.zeros(size, dtype=torch.int64, device=kernels.device)
        self._sizes: list[int] = []
        self._replays: list[tuple[Callable[[], None], Tensor]] = []

    def record(self, max_tokens: int, ranks: Ranks) -> None:
        """If any graph fails on any rank, there are none."""
        recorder = Recorder()
        # The largest goes first, so that the others fit in its memory.
        for size in sorted({min(size, max_tokens) for size in SIZES}, reverse=True):
            if fault := self._record(size, recorder, ranks):
                logger.warning(f"CUDA graphs failed their self-check, so small steps are slower ({fault})")
                self._sizes, self._replays = [], []
                return

    def fits(self, batch: Batch) -> bool:
        return bool(self._sizes) and len(batch.tokens) <= self._sizes[-1]

    def replay(self, batch: Batch) -> Tensor:
        index = bisect_left(self._sizes, len(batch.tokens))
        self._kernels.fixed_plan(self._pad(batch, self._sizes[index]), self._buffer)
        replay, states = self._replays[index]
        replay()
        return states[: len(batch.logit_rows)]

    def _record(self, size: int, recorder: Recorder, ranks: Ranks) -> str | None:
        example, other = (self._pad(self._example(token), size) for token in (1, 0))
        # Nothing can be compiled or set up while recording, so the step is launched once before.
        states = self._model.forward(self._kernels.fixed_plan(example, self._buffer), self._caches)
        expected = states[0].to(torch.float32, copy=True)
        plan, fault = self._kernels.fixed_plan(other, self._buffer), None
        try:
            replay = recorder.record(lambda: self._model.forward(plan, self._caches))
        except Exception as error:
            fault = f"{type(error).__name__}: {first_line(error)}"
        if fault := ranks.first_fault(fault):
            return fault
        self._sizes.insert(0, size)
        self._replays.insert(0, (replay, states))

        states.zero_()
        self._kernels.fixed_plan(example, self._buffer)
        replay()
        matches = (states[0] - expected).norm() <= TOLERANCE * expected.norm()
        return ranks.first_fault(None if matches else f"a replay of {size} tokens gives other results")

    def _example(self, token: int) -> Batch:
        zero = np.zeros(1, np.int64)
        return Batch(zero + token, zero, np.arange(2), np.zeros((1, 1), np.int32), zero, [])

    def _pad(self, batch: Batch, size: int) -> Batch:
        """The padding is one more sequence, all of whose tokens stand at position 0 of the spare block."""
        tokens, positions, starts, tables = batch.tokens, batch.positions, batch.starts, batch.block_tables
        if len(tokens) < size:
            tokens, positions, starts = _extend(tokens, size), _extend(positions, size), np.append(starts, size)
            tables = np.concatenate([tables, np.full_like(tables[:1], self._spare_block)])
        return Batch(tokens, positions, starts, tables, _extend(batch.logit_rows, min(size, self._max_logits)), [])


def _extend(values: Any, size: int) -> Any:
    return np.concatenate([values, np.zeros(size - len(values), values.dtype)])
