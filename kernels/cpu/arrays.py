"""Tensors as the arrays that kernels take, and the memory that they work in."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .jit import Array

PAGE_BYTES = 4096


def array_of(tensor: Tensor) -> Array:
    """The tensor's memory, for numba. The view is remembered, since making it costs more than a small kernel."""
    try:
        return tensor.__dict__["array"]
    except KeyError:
        assert tensor.is_contiguous()
        array = tensor.__dict__["array"] = _view(tensor)
        return array


def rows_of(tensor: Tensor) -> Array:
    """For a tensor with gaps between its rows, a matrix whose rows take in the gaps, which kernels must not touch.

    That is contiguous, so numba needs no second version of a kernel for it.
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
    """So many bytes of zeros, in huge pages if they are many: NumPy asks for those, and torch does not."""
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:size]


class Workspace:
    """Room for results that last only as long as one operation. It grows to the largest that was asked for."""

    def __init__(self) -> None:
        self._memory = pages(0)

    def matrix(self, rows: int, width: int, dtype: Any) -> Array:
        size = rows * width * np.dtype(dtype).itemsize
        if len(self._memory) < size:
            self._memory = pages(max(size, 2 * len(self._memory)))
        return np.ndarray((rows, width), dtype, self._memory)
