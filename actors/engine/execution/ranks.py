"""Communication between the tensor-parallel ranks that share one copy of a model."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ....params.errors import InputError
from ..models.tensor_parallel import TensorParallel

NEVER = timedelta(days=3650)
"""How long an idle rank waits for a batch. A dead leader closes its sockets, which ends the wait with an error."""


class Ranks(TensorParallel):
    """The ranks in torch.distributed's default group. Rank 0 leads, and all make the same calls in the same order."""

    def __init__(self, size: int = 1) -> None:
        super().__init__(size)
        if size > 1:
            if (joined := dist.get_world_size() if dist.is_initialized() else 1) != size:
                raise InputError(f"tensor_parallel_size is {size}, but torch.distributed has {joined} process(es)")
            self.rank = dist.get_rank()
            # Waiting in NCCL would keep a GPU spinning, and make the host wait for its device to read a batch.
            self._hosts = dist.new_group(backend="gloo", timeout=NEVER)

    def barrier(self) -> None:
        self.least(0)

    def least(self, value: int) -> int:
        if self.size == 1:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MIN, self._hosts)
        return int(values)

    def first_fault(self, fault: str | None) -> str | None:
        """Return the first error message that any rank passed, or None, so that all ranks fall back together."""
        faults = [fault] * self.size
        if self.size > 1:
            dist.all_gather_object(faults, fault, self._hosts)
        return next(filter(None, faults), None)

    def announce(self, message: object) -> None:
        if self.size > 1:
            dist.broadcast_object_list([message], 0, self._hosts)

    def next_announcement(self) -> Any:
        message: list[Any] = [None]
        dist.broadcast_object_list(message, 0, self._hosts)
        return message[0]

    def broadcast(self, values: torch.Tensor) -> None:
        """Copy `values` from rank 0's device to the other ranks', in place."""
        if self.size > 1:
            dist.broadcast(values, 0)
