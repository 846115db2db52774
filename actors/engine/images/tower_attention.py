"""Runs a vision tower's attention on rayform's CPU kernels, which take about a third of torch's time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ....kernels.batch import BLOCK_SIZE, Batch
from ....kernels.reference import Kernels
from ....kernels.specs import Attention, Rotary

LEAST_PATCHES = 256
"""With fewer patches, laying out the keys for the kernels costs more than it saves."""


class TowerAttention(TorchFunctionMode):
    """A context in which unmasked, non-causal attention runs on rayform's kernels. Other attention stays in torch."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and self._takes(*args, **kwargs):
            return self._attend(*args, scale=kwargs.get("scale"))
        return func(*args, **kwargs)

    def _takes(self, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> bool:
        is_plain = queries.ndim == 4 and queries.shape == keys.shape == values.shape and not options.get("is_causal")
        if not is_plain or queries.shape[2] < LEAST_PATCHES:
            return False
        mask = options.get("attn_mask")
        return mask is None or bool(mask.all() if mask.dtype == torch.bool else not mask.any())

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, *, scale: float | None) -> Tensor:
        kernels, (images, heads, patches, size) = self._kernels, queries.shape
        spec = Attention(heads, heads, size, scale or size**-0.5, bidirectional=True)
        tables = np.arange(images * -(-patches // BLOCK_SIZE), dtype=np.int32).reshape(images, -1)
        positions, last_visible = np.tile(np.arange(patches), images), np.full(images * patches, patches - 1)
        plan = kernels.plan(Batch(positions, np.arange(images + 1) * patches, tables, last_visible))
        qkv = torch.empty(images, patches, 3, heads, size, dtype=kernels.sum_dtype)
        for target, part in zip(qkv.unbind(2), (queries, keys, values), strict=True):
            target.copy_(part.transpose(1, 2))
        qkv = qkv.view(images * patches, -1)
        cache = torch.zeros(tables.size, *kernels.block_shape(spec), dtype=kernels.dtype)
        out = torch.empty(images * patches, heads * size, dtype=kernels.dtype)
        kernels.store(qkv, spec, Rotary(), cache, plan)
        kernels.attend(qkv, spec, cache, plan, out)
        return out.view(images, patches, heads, size).transpose(1, 2).to(queries.dtype)
