"""One shard of the model and its KV cache, on one device."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...params.config import EngineConfig
from .checkpoint import Checkpoint
from .device import cache_blocks, choose_kernels, step_tokens
from .loading import load_model
from .scheduler import Chunk


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.kernels = kernels = choose_kernels(config, checkpoint.model_config)
        self.max_tokens = step_tokens(config, kernels, checkpoint.max_model_len)
        self.model = load_model(config, checkpoint, kernels, self.max_tokens)
        self.blocks = cache_blocks(config, kernels, self.model.layers, checkpoint.max_model_len)
        # Zeros claim the memory now, so that a job's memory does not grow as it runs.
        self._caches = [
            torch.zeros(self.blocks, *kernels.block_shape(layer), dtype=kernels.dtype, device=kernels.device)
            for layer in self.model.layers
        ]

    def forward(self, batch: Batch) -> Tensor:
        if batch.copies:
            self.kernels.copy_blocks(self._caches, batch.copies)
        return self.model.forward(self.kernels.plan(batch), self._caches)


def pack(chunks: list[Chunk], copies: list[tuple[int, int]]) -> Batch:
    """Lay the chunks end to end. Their rows of logits come in the same order."""
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    tables = np.zeros((len(chunks), max(len(sequence.blocks) for sequence, _ in chunks)), np.int32)
    for index, (sequence, count) in enumerate(chunks):
        first = sequence.computed
        tokens += sequence.tokens[first : first + count]
        positions += range(first, first + count)
        logit_rows += range(len(tokens) - sequence.logits_in(count), len(tokens))
        starts.append(len(tokens))
        tables[index, : len(sequence.blocks)] = sequence.block_table
    arrays = np.array(tokens, np.int64), np.array(positions, np.int64), np.array(starts, np.int64)
    return Batch(*arrays, tables, np.array(logit_rows, np.int64), copies)
