"""Small steps as CUDA graphs, since launching their kernels one by one takes longer than running them.

There is a graph for each of several numbers of tokens, and a step is padded to the next. It may hold any mix of
sampled tokens, forced tokens and prompts: under a constraint, few steps have exactly one token for each sequence.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import NO_STATE, Batch, StateBatch
from ....kernels.cuda.backend import CudaKernels
from ....kernels.cuda.plan import fixed_size, fixed_state_size
from ....params.errors import first_line
from ..models.model import Model
from ..models.probe import made_up_input
from ..models.step import ModelInput, Step
from ..scheduling.cache_kinds import PageLayout
from .advice import fallbacks
from .ranks import Ranks

SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 1025, 64))
TOLERANCE = 0.01
"""The relative error allowed in a replay. It runs the same kernels, so only sums across ranks may differ."""


class Recorder:
    """Records CUDA graphs into one shared memory pool, which is safe since only one runs at a time."""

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
    """Records and replays a model's forward pass as CUDA graphs, one for each padded step size.

    The model must return its states in a fixed buffer. Padding tokens write to an extra page of each cache kind, after
    the first `pages`.
    """

    def __init__(
        self, model: Model, kernels: CudaKernels, layout: PageLayout, pages: int, max_sequences: int, max_blocks: int
    ) -> None:
        def buffer(size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int64, device=kernels.device)

        self._model, self._kernels, self._layout, self._max_logits = model, kernels, layout, max_sequences
        self._spare_blocks = layout.blocks_in_pages(pages)
        most, table_entries = SIZES[-1], (max_sequences + 1) * max_blocks
        self._rows = buffer(3 * most).view(3, most)
        """The tokens, their positions and the logit rows."""
        self._plans = {
            kind: buffer(fixed_state_size(most) if kind.recurrent else fixed_size(most, table_entries))
            for kind in layout.kinds
        }
        self._sizes: list[int] = []
        self._replays: list[tuple[Callable[[], None], Tensor]] = []

    def rehearse(self, max_tokens: int) -> None:
        """Run the largest graph's step without recording it, so that the graphs' memory can be measured."""
        self._model.forward(self._load(self._example(0), min(SIZES[-1], max_tokens)))

    def record(self, max_tokens: int, ranks: Ranks) -> None:
        """Record and check a graph for each size. If any fails on any rank, warn and use no graphs."""
        recorder = Recorder()
        # The largest goes first, so that the others fit in its memory.
        for size in sorted({min(size, max_tokens) for size in SIZES}, reverse=True):
            if fault := self._record(size, recorder, ranks):
                fallbacks.warning(f"CUDA graphs failed their self-check, so small steps are slower ({fault})")
                self._sizes, self._replays = [], []
                return

    def fits(self, inputs: ModelInput) -> bool:
        return bool(self._sizes) and len(inputs.tokens) <= self._sizes[-1] and inputs.images is None

    def load(self, inputs: ModelInput) -> Step:
        return self._load(inputs, self._sizes[bisect_left(self._sizes, len(inputs.tokens))])

    def replay(self, inputs: ModelInput) -> Tensor:
        """Replay the graph for `inputs`, which `load` must have just loaded, and return the states for its logits."""
        replay, states = self._replays[bisect_left(self._sizes, len(inputs.tokens))]
        replay()
        return states[: len(inputs.logit_rows)]

    def _record(self, size: int, recorder: Recorder, ranks: Ranks) -> str | None:
        # Nothing can be compiled or set up while recording, so the step is launched once before.
        states = self._model.forward(self._load(self._example(1), size))
        expected = states[0].to(torch.float32, copy=True)
        step, fault = self._load(self._example(0), size), None
        try:
            replay = recorder.record(lambda: self._model.forward(step.restarted()))
        except Exception as error:
            fault = f"{type(error).__name__}: {first_line(error)}"
        if fault := ranks.first_fault(fault):
            return fault
        self._sizes.insert(0, size)
        self._replays.insert(0, (replay, states))

        states.zero_()
        self._load(self._example(1), size)
        replay()
        matches = (states[0] - expected).norm() <= TOLERANCE * expected.norm()
        return ranks.first_fault(None if matches else f"a replay of {size} tokens gives other results")

    def _example(self, token: int) -> ModelInput:
        """Build a one-token step. Its blocks are in the cache's first pages, which no sequence holds yet."""
        blocks = {kind: np.array([block]) for kind, block in self._layout.blocks_in_pages(0).items()}
        return made_up_input(np.array([token]), np.zeros(1, np.int64), np.arange(2), blocks)

    def _load(self, inputs: ModelInput, size: int) -> Step:
        """Put a step, padded to `size` tokens, where the graphs read it."""
        kernels, rows = self._kernels, np.zeros(self._rows.shape, np.int64)
        for row, values in zip(rows, (inputs.tokens, inputs.positions, inputs.logit_rows), strict=True):
            row[: len(values)] = values
        tokens, positions, logit_rows = self._rows.copy_(kernels.stage(rows), non_blocking=True)[:, :size]
        plans = {
            kind: kernels.fixed_state_plan(_pad_states(batch, size), self._plans[kind])
            if isinstance(batch, StateBatch)
            else kernels.fixed_plan(_pad(batch, size, self._spare_blocks[kind]), self._plans[kind])
            for kind, batch in inputs.batches.items()
        }
        return Step(kernels, self._model.workspace, tokens, positions, logit_rows[: self._max_logits], plans)


def _pad(batch: Batch, size: int, spare_block: int) -> Batch:
    """Pad a batch to `size` tokens with one more sequence, whose tokens are all at position 0 of `spare_block`."""
    if len(batch.positions) == size:
        return batch
    tables = np.concatenate([batch.block_tables, np.full_like(batch.block_tables[:1], spare_block)])
    return Batch(_extend(batch.positions, size, 0), np.append(batch.starts, size), tables)


def _pad_states(batch: StateBatch, size: int) -> StateBatch:
    if len(batch.targets) == size:
        return batch
    sources = np.append(batch.sources, NO_STATE)
    return StateBatch(np.append(batch.starts, size), sources, _extend(batch.targets, size, NO_STATE))


def _extend(values: Any, size: int, filler: int) -> Any:
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])
