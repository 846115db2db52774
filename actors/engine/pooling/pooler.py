"""Pools the hidden states of a text's tokens into one vector."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from torch.nn import functional

from ....kernels.batch import Batch, Integers
from ....kernels.reference import Kernels
from ....params.pooling import PoolingParams
from .recipe import Recipe

Head = list[Callable[[Tensor], Tensor]]
"""The layers that follow the pooling, in float32."""


def pool(states: Tensor, batch: Batch, unpooled: Integers, mode: str, kernels: Kernels) -> Tensor:
    """Pool each text's rows of `states` into one row by `mode`, leaving out its first `unpooled` tokens."""
    if mode in ("cls", "lasttoken"):
        return states[kernels.upload(batch.starts[:-1] + unpooled if mode == "cls" else batch.starts[1:] - 1)].float()
    rows = np.flatnonzero(batch.positions >= unpooled[batch.sequence_of_tokens()])
    counts = np.diff(batch.starts) - unpooled
    starts = counts.cumsum() - counts
    bags = kernels.upload(rows), states.float(), kernels.upload(starts)
    if mode == "max":
        return functional.embedding_bag(*bags, mode="max")
    weights = (batch.positions[rows] + 1 if mode == "weightedmean" else np.ones(len(rows))).astype(np.float32)
    totals = np.add.reduceat(weights, starts)[:, None]
    sums = functional.embedding_bag(*bags, mode="sum", per_sample_weights=kernels.upload(weights))
    return sums / kernels.upload(np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)


def finish(vectors: Tensor, recipe: Recipe, params: PoolingParams) -> Tensor:
    """Shorten and normalize embeddings, or turn logits into probabilities, as the params and the model ask."""
    vectors = vectors[:, : params.dimensions]
    wanted = params.normalize if params.use_activation is None and recipe.task == "embed" else params.use_activation
    if not (recipe.activation if wanted is None else wanted):
        return vectors
    if recipe.task == "embed":
        return functional.normalize(vectors)
    return vectors.sigmoid() if recipe.activation == "sigmoid" or recipe.size == 1 else vectors.softmax(1)
