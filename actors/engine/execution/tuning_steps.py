"""Steps like a job's, in which the GPU's kernels time their tiles."""

from dataclasses import replace

import numpy as np
import torch

from ....kernels.batch import Batch, Integers
from ....kernels.cuda.backend import CudaKernels
from ..models.cache import bind, lay_out
from ..models.model import Model
from ..models.probe import made_up_input
from ..models.step import ModelInput
from ..scheduling.cache_kinds import PageLayout, blocks_for

TUNING_SECONDS = 30.0
CONTEXT = 512
STEPS = ((256, 1), (2, CONTEXT), (16, CONTEXT), (64, 1), (16, 1))
"""Sequences, and the new tokens of each. Where a job spends most comes first, since the time may run out."""


def tune(model: Model, vocab_size: int, context: int, max_sequences: int, max_tokens: int, cache_bytes: int) -> None:
    """It borrows at most `cache_bytes`, and leaves the model bound to a cache of one page for each kind."""
    kernels, layout, context = model.kernels, lay_out(model.caches), min(context, CONTEXT)
    assert isinstance(kernels, CudaKernels)
    kinds, rng = len(layout.kinds), np.random.default_rng(0)
    places = max(1, min(cache_bytes // (kinds * layout.page_bytes), min(max_sequences, 256) * blocks_for(context)))
    bind(model.caches, layout, places * kinds, kernels)
    with kernels.gpu.tuner.tuning(torch.cuda.get_device_name(kernels.device), TUNING_SECONDS):
        for sequences, new in STEPS:
            new = min(new, context, max_tokens)
            tokens = rng.integers(vocab_size, size=(min(sequences, max_sequences, max_tokens // new), new))
            model.forward(model.prepare(_spread_over(places, layout, tokens, context)))
    bind(model.caches, layout, kinds, kernels)


def _spread_over(places: int, layout: PageLayout, tokens: Integers, context: int) -> ModelInput:
    """A row of tokens ends each context. Blocks differ where they can, or attention would find them in the L2."""
    (count, new), depth = tokens.shape, blocks_for(context)
    blocks = [layout.blocks_in_pages(place % places * len(layout.kinds)) for place in range(count * depth)]
    tables = {kind: np.array([own[kind] for own in blocks]).reshape(depth, count).T for kind in layout.kinds}
    positions, starts = np.tile(np.arange(context - new, context), count), np.arange(count + 1) * new
    inputs = made_up_input(tokens.ravel(), positions, starts, {kind: table[:, 0] for kind, table in tables.items()})
    for kind, batch in inputs.batches.items():
        if isinstance(batch, Batch):
            inputs.batches[kind] = replace(batch, block_tables=tables[kind].astype(np.int32, order="C"))
    return inputs
