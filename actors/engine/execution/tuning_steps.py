"""Runs synthetic steps like a job's, so that the GPU kernels can autotune their tile sizes."""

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
STEPS = ((256, 1, 512), (2, 512, 512), (16, 512, 512), (4, 2048, 3072), (64, 1, 512), (16, 1, 512), (1, 4096, 12288))
"""Sequences, the new tokens of each, and its length. Where a job spends most comes first, since time may run out."""


def tune(model: Model, vocab_size: int, context: int, max_sequences: int, max_tokens: int, cache_bytes: int) -> None:
    """Time the tiles on a cache of at most `cache_bytes`. The model is left bound to one page for each kind."""
    kernels, layout = model.kernels, lay_out(model.caches)
    assert isinstance(kernels, CudaKernels)
    steps = []
    for sequences, new, length in STEPS:
        new = min(new, context, max_tokens)
        steps.append((min(sequences, max_sequences, max_tokens // new), new, min(length, context)))
    kinds, blocks = len(layout.kinds), max(sequences * blocks_for(length) for sequences, _, length in steps)
    places = max(1, min(cache_bytes // (kinds * layout.page_bytes), blocks))
    bind(model.caches, layout, places * kinds, kernels)
    rng, generator = np.random.default_rng(0), torch.Generator(kernels.device).manual_seed(0)
    for cache in model.caches:  # On zeros, a tile that reads the wrong blocks would agree with the default.
        if not cache.kind.recurrent:
            cache.blocks.normal_(generator=generator)
    with kernels.gpu.tuner.tuning(torch.cuda.get_device_name(kernels.device), TUNING_SECONDS):
        for sequences, new, length in steps:
            tokens = rng.integers(vocab_size, size=(sequences, new))
            model.forward(model.prepare(spread_over(places, layout, tokens, length)))
    bind(model.caches, layout, kinds, kernels)


def spread_over(places: int, layout: PageLayout, tokens: Integers, context: int) -> ModelInput:
    """Make a step in which a row of tokens ends each context, on a cache of `places` pages for each kind.

    Blocks differ where they can, or attention would find them in the L2 cache.
    """
    (count, new), depth = tokens.shape, blocks_for(context)
    blocks = [layout.blocks_in_pages(place % places * len(layout.kinds)) for place in range(count * depth)]
    tables = {kind: np.array([own[kind] for own in blocks]).reshape(depth, count).T for kind in layout.kinds}
    positions, starts = np.tile(np.arange(context - new, context), count), np.arange(count + 1) * new
    inputs = made_up_input(tokens.ravel(), positions, starts, {kind: table[:, 0] for kind, table in tables.items()})
    for kind, batch in inputs.batches.items():
        if isinstance(batch, Batch):
            inputs.batches[kind] = replace(batch, block_tables=tables[kind].astype(np.int32, order="C"))
    return inputs
