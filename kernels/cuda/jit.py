"""Triton's decorator, with a type."""

from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any]) -> Any:
    """Compiled again for each dtype and constexpr, so what varies from step to step must come in a tensor."""
    return triton.jit(function)


def padded(size: int) -> int:
    """The side of a tile that covers `size` values: a power of two, and enough for a matrix instruction."""
    return max(16, 1 << (size - 1).bit_length())
