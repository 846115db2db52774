"""One rank's place among those that share a copy of a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


class TensorParallel:
    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size, self.rank = size, rank

    def share(self, count: int) -> range:
        """This rank's part of so many things. Fewer things than ranks, as KV heads may be, go to several each."""
        start = count * self.rank // self.size
        return range(start, max(count * (self.rank + 1) // self.size, start + 1))

    @contextmanager
    def adding_to(self, total: Tensor) -> Iterator[Tensor]:
        """What the ranks add to the yielded tensor is added to the `total` of each."""
        if self.size == 1:
            yield total
        else:
            own = torch.zeros_like(total)
            yield own
            dist.all_reduce(own)
            total += own
