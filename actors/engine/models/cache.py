"""Describes each layer's KV cache or recurrent state, and places it in the cache's memory."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....kernels.reference import Kernels
from ....kernels.specs import Attention, Recurrence
from ....params.errors import InputError
from ..scheduling.cache_kinds import CacheKind, PageLayout

ALIGNMENT = 64
TOLERATED_WASTE = 0.05
"""The fraction of a page that may go unused, for the cache kind that fills it worst."""


@dataclass(eq=False)
class LayerCache:
    """One layer's KV cache or recurrent state. Layers that share keys and values share one instance."""

    kind: CacheKind
    shape: tuple[int, ...]
    """The shape of one block."""
    dtype: torch.dtype
    blocks: Tensor = field(init=False)
    """The layer's view of the cache's memory, [blocks, *shape]. `bind` sets it."""

    @classmethod
    def of_attention(cls, layer: Attention, kernels: Kernels, max_model_len: int) -> "LayerCache":
        window, chunk = (reach if reach and reach < max_model_len else None for reach in (layer.window, layer.chunk))
        return cls(CacheKind(window, chunk), kernels.block_shape(layer), kernels.cache_dtype(layer))

    @classmethod
    def of_recurrence(cls, layer: Recurrence, kernels: Kernels) -> "LayerCache":
        return cls(CacheKind(recurrent=True), (kernels.state_size(layer),), torch.float32)

    @property
    def block_bytes(self) -> int:
        return _round_up(math.prod(self.shape) * self.dtype.itemsize, ALIGNMENT)


def lay_out(caches: list[LayerCache]) -> PageLayout:
    """Choose the cache's page size: a small multiple of the largest block, which wastes little for any kind.

    A block of one kind holds the data of all the layers of that kind.
    """
    sizes = dict.fromkeys((cache.kind for cache in caches), 0)
    for cache in caches:
        sizes[cache.kind] += cache.block_bytes
    if all(kind.recurrent for kind in sizes):
        raise InputError("the model has no attention layer")

    def waste(page: int) -> float:
        return max(TOLERATED_WASTE, *(page % size / page for size in sizes.values()))

    page = min((count * max(sizes.values()) for count in range(1, 9)), key=waste)
    counts = [page // size for size in sizes.values()]
    return PageLayout(list(sizes), counts, _round_up(page, math.lcm(*counts) * ALIGNMENT))


def bind(caches: list[LayerCache], layout: PageLayout, pages: int, kernels: Kernels) -> Tensor:
    """Allocate `pages` cache pages, give every layer its view of them, and return the memory.

    Zeroing commits the memory now, so a job's memory use does not grow later.
    """
    memory = kernels.zeros((pages * layout.page_bytes,), torch.uint8)
    for kind, per_page in zip(layout.kinds, layout.blocks_per_page, strict=True):
        unclaimed = memory.view(pages * per_page, -1)
        for cache in caches:
            if cache.kind == kind:
                values = unclaimed.view(cache.dtype)[:, : math.prod(cache.shape)]
                cache.blocks, unclaimed = values.unflatten(1, cache.shape), unclaimed[:, cache.block_bytes :]
    return memory


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
