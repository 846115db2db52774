"""Copies all of a step's results from the device to the host in one transfer to pinned memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ....kernels.reference import Kernels


class Readback:
    """A batched copy from device to host: `add` tensors, `start` the copy, then `deliver` to their callbacks."""

    def __init__(self, kernels: Kernels, waiting: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Start with nothing to copy. Any wait for the device happens inside the context manager `waiting()`."""
        self._kernels, self._waiting = kernels, waiting
        self._wanted: list[tuple[Callable[..., None], tuple[Tensor, ...]]] = []
        self._copied: Any = None

    def add(self, receive: Callable[..., None], *tensors: Tensor) -> None:
        """Register int32 or float32 tensors. `deliver` will call `receive` with each of them as a list."""
        self._wanted.append((receive, tensors))

    def start(self) -> None:
        if not (self._kernels.asynchronous and self._wanted):
            return
        words = [tensor.reshape(-1).view(torch.int32) for _, tensors in self._wanted for tensor in tensors]
        joined = (words[0] if len(words) == 1 else torch.cat(words)).to("cpu", non_blocking=True)
        self._copied = torch.get_device_module(self._kernels.device).Event()
        self._copied.record()
        parts = iter(joined.split([len(each) for each in words]))
        self._wanted = [
            (receive, tuple(next(parts).view(tensor.dtype).view(tensor.shape) for tensor in tensors))
            for receive, tensors in self._wanted
        ]

    def deliver(self) -> None:
        """Wait for the copy, but not for later GPU work, and call the callbacks. A second call does nothing."""
        # Waiting releases the GIL, which another thread may then keep for milliseconds.
        if self._copied and not self._copied.query():
            with self._waiting():
                self._copied.synchronize()
        wanted, self._wanted, self._copied = self._wanted, [], None
        for receive, tensors in wanted:
            receive(*(tensor.tolist() for tensor in tensors))
