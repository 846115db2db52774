"""One shard of the model and its KV cache, on one device."""

from functools import partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import SAMPLING_ROW, Batch, mask_words
from ....params.config import EngineConfig
from ..models.checkpoint import Checkpoint
from ..models.fused import FusedModel
from ..models.loader import load_model
from ..scheduling.block_pool import blocks_for
from ..scheduling.scheduler import Chunk
from ..scheduling.sequence import Sequence
from .device import cache_blocks, choose_kernels, require_room, step_tokens
from .ranks import Ranks

if TYPE_CHECKING:
    pass


class ModelRunner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config, self._checkpoint = config, checkpoint
        self._ranks = ranks = Ranks(config.tensor_parallel_size)
        self.kernels = kernels = choose_kernels(config, checkpoint.model_config, ranks)
        self.max_tokens = step_tokens(config, kernels, checkpoint.max_model_len)
        try:
            self.model = load_model(
                config, checkpoint, kernels, ranks, self.max_tokens, partial(require_room, config, kernels)
            )
            blocks = cache_blocks(config, kernels, self.model.layers, checkpoint.max_model_len, self._largest_step)
            self.blocks = ranks.least(blocks)
            graphed = kernels.recordable and isinstance(self.model, FusedModel) and not config.enforce_eager
            self._caches = self._new_caches(self.blocks + graphed)  # The padding of graphs takes a block.
            self._graphs = self._record_graphs() if graphed else None
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"{config.model} does not fit on the GPU: lower max_num_batched_tokens ({self.max_tokens}), "
                f"max_num_seqs ({config.max_num_seqs}) or kv_cache_memory_bytes, or raise tensor_parallel_size "
                f"({ranks.size}). {error}"
            ) from error

    def forward(self, batch: Batch) -> Tensor:
        """On a GPU this returns once the work is queued."""
        self._ranks.announce(batch)
        return self._run(batch)

    def follow(self) -> NoReturn:
        while True:
            self._run(self._ranks.next_batch())

    def _run(self, batch: Batch) -> Tensor:
        if batch.copies:
            self.kernels.copy_blocks(self._caches, batch.copies)
        if self._graphs and self._graphs.fits(batch):
            return self._graphs.replay(batch)
        return self.model.forward(self.kernels.plan(batch), self._caches)

    def _new_caches(self, blocks: int) -> list[Tensor]:
        # Zeros claim the memory now, so that a job's memory does not grow as it runs.
        kernels = self.kernels
        return [kernels.zeros((blocks, *kernels.block_shape(layer)), kernels.dtype) for layer in self.model.layers]

    def _largest_step(self) -> None:
        """The most tokens, at the end of the longest context, with the most logits. Only its memory matters."""
        context, tokens = self._checkpoint.max_model_len, np.arange(self.max_tokens)
        length, rows = min(context, len(tokens)), tokens[: self._config.max_num_seqs]
        starts = np.append(tokens[::length], len(tokens))
        tables = np.zeros((len(starts) - 1, blocks_for(context)), np.int32)
        batch = Batch(np.zeros_like(tokens), context - length + tokens % length, starts, tables, rows, [])
        states = self.model.forward(self.kernels.plan(batch), self._new_caches(1))
        logits = self.model.logits(states, np.ones((len(rows), mask_words(self._checkpoint.vocab_size)), np.uint32))
        logprobs = logits.clone().log_softmax(-1)
        self.kernels.sample(logprobs, np.ones(len(rows), SAMPLING_ROW))

    def _record_graphs(self) -> "CudaGraphs":
        from ....kernels.cuda.backend import CudaKernels
        from .cuda_graphs import CudaGraphs

        assert isinstance(self.kernels, CudaKernels)
        max_blocks = blocks_for(self._checkpoint.max_model_len)
        graphs = CudaGraphs(self.model, self.kernels, self._caches, self._config.max_num_seqs, max_blocks)
        graphs.record(self.max_tokens, self._ranks)
        return graphs


def pack(chunks: list[Chunk], drafts: dict[Sequence, list[int]], copies: list[tuple[int, int]]) -> Batch:
    """Lay the chunks end to end, each with its draft. Their rows of logits come in the same order."""
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    tables = np.zeros((len(chunks), max(len(sequence.blocks) for sequence, _ in chunks)), np.int32)
    for index, (sequence, count) in enumerate(chunks):
        first, draft = sequence.computed, drafts.get(sequence, [])
        tokens += sequence.tokens[first : first + count] + draft
        positions += range(first, first + count + len(draft))
        logit_rows += range(len(tokens) - sequence.logits_in(count) - len(draft), len(tokens))
        starts.append(len(tokens))
        tables[index, : len(sequence.blocks)] = sequence.block_table
    arrays = np.array(tokens, np.int64), np.array(positions, np.int64), np.array(starts, np.int64)
    return Batch(*arrays, tables, np.array(logit_rows, np.int64), copies)
