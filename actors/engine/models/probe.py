"""Synthetic engine steps, for checking a model and measuring its memory."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import NO_STATE, Batch, Integers, StateBatch
from ..scheduling.cache_kinds import CacheKind, blocks_for
from .cache import bind, lay_out
from .model import Model
from .step import ModelInput, Step

PROBE_LENGTH = 12
HEADROOM = 2


def probe_tokens(vocab_size: int, max_model_len: int) -> Integers:
    return np.random.default_rng(0).integers(vocab_size, size=(2, min(PROBE_LENGTH, max_model_len)))


def probe_logits(model: Model, tokens: Integers) -> Tensor:
    """Run short sequences in one batch, in two steps so that the cache is read, and return their last logits."""
    *_, (_, states) = _probe(model, tokens)
    return model.logits(states, None)


def overflows(model: Model, tokens: Integers) -> bool:
    """Return whether a probe's activations overflow the model's dtype, or come so close that real text might."""
    limit = torch.finfo(model.kernels.dtype).max / HEADROOM
    checks = []
    for step, states in _probe(model, tokens):
        checks += [(values.abs() <= limit).all() for values in step.carried.values()]
        checks.append(model.logits(states, None).isfinite().all())
    return not all(checks)


def _probe(model: Model, tokens: Integers) -> Iterator[tuple[Step, Tensor]]:
    (count, length), layout = tokens.shape, lay_out(model.caches)
    bind(model.caches, layout, count * len(layout.kinds), model.kernels)
    blocks = [layout.blocks_in_pages(sequence * len(layout.kinds)) for sequence in reversed(range(count))]
    first_blocks = {kind: np.array([own[kind] for own in blocks]) for kind in layout.kinds}
    for positions in np.split(np.arange(length), [length - 1]):
        starts = np.arange(count + 1) * len(positions)
        inputs = made_up_input(tokens[:, positions].flatten(), np.tile(positions, count), starts, first_blocks)
        step = model.prepare(inputs)
        yield step, model.forward(step)


def made_up_input(
    tokens: Integers, positions: Integers, starts: Integers, blocks: dict[CacheKind, Integers]
) -> ModelInput:
    """Build a synthetic step in which each sequence reuses one block of each kind and asks for its last logits."""
    batches: dict[CacheKind, Batch | StateBatch] = {}
    for kind, own in blocks.items():
        if kind.recurrent:
            targets = np.full(len(tokens), NO_STATE)
            targets[starts[1:] - 1] = own
            batches[kind] = StateBatch(starts, np.where(positions[starts[:-1]] > 0, own, NO_STATE), targets)
        else:
            tables = np.repeat(own[:, None], blocks_for(int(positions.max()) + 1), axis=1)
            batches[kind] = Batch(positions, starts, tables.astype(np.int32))
    return ModelInput(tokens, positions, starts[1:] - 1, batches)
