"""NumPy views of tensors for the numba kernels, and scratch memory for them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .jit import Array

PAGE_BYTES = 4096


def array_of(tensor: Tensor) -> Array:
    """Return a NumPy view of a contiguous tensor. It is cached, since making it costs more than a small kernel."""
    try:
        return tensor.__dict__["array"]
    except KeyError:
        assert tensor.is_contiguous()
        array = tensor.__dict__["array"] = _view(tensor)
        return array


def rows_of(tensor: Tensor) -> Array:
    """Return a cached 2D NumPy view of a tensor, in which each row includes any stride gap after it.

    Kernels must not touch the gaps. The view is contiguous, so numba needs no second version of a kernel for it.
    """
    try:
        return tensor.__dict__["rows"]
    except KeyError:
        array = _view(tensor)
        if not array.flags.c_contiguous:
            assert array[0].flags.c_contiguous
            stride, itemsize = array.strides[0], array.itemsize
            array = np.lib.stride_tricks.as_strided(array, (len(array), stride // itemsize), (stride, itemsize))
        elif array.ndim > 2:
            array = array.reshape(len(array), math.prod(array.shape[1:]))
        tensor.__dict__["rows"] = array
        return array


def _view(tensor: Tensor) -> Array:
    plain = tensor.detach()
    return (plain.view(torch.uint16) if plain.dtype == torch.bfloat16 else plain).numpy()


def pages(size: int) -> Array:
    """Allocate `size` zeroed, page-aligned bytes. NumPy uses huge pages for large buffers, which torch does not."""
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:size]


class ScratchMemory:
    """Reusable scratch memory for one operation's temporary results. It grows to the largest size requested."""

    def __init__(self) -> None:
        self._memory = pages(0)

    def matrix(self, rows: int, width: int, dtype: Any) -> Array:
        size = rows * width * np.dtype(dtype).itemsize
        if len(self._memory) < size:
            self._memory = pages(max(size, 2 * len(self._memory)))
        return np.ndarray((rows, width), dtype, self._memory)
