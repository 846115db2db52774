"""What each layer keeps of a sequence, and where that lies in the cache's memory."""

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
"""Of a page, for the kind that fills it worst."""


@dataclass(eq=False)
class LayerCache:
    """A layer that reads another's keys and values has the same one."""

    kind: CacheKind
    shape: tuple[int, ...]
    """Of one block."""
    dtype: torch.dtype
    blocks: Tensor = field(init=False)
    """[blocks, *shape], once it is bound."""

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
    """A block of one kind holds all the layers of that kind. A page is a few of the largest blocks."""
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
    """Give every layer its view of so many new pages. Zeros claim them now, so a job's memory does not grow."""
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
