"""Triton's decorator, with a type."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any]) -> Any:
    """Compiled again for each dtype and constexpr, and for an integer that is 1 or a multiple of 16.

    So what varies from step to step comes in a tensor, or in an integer whose name ends in `_count`.
    """
    counts = [name for name in inspect.signature(function).parameters if name.endswith("_count")]
    return triton.jit(function, do_not_specialize=counts)


def padded(size: int, least: int = 16) -> int:
    """The side of a tile that covers `size` values: a power of two, and by default enough for a matrix instruction."""
    return max(least, 1 << (size - 1).bit_length())


def cdiv(size: int, step: int) -> int:
    """Triton's own takes microseconds, in unwrapping its arguments."""
    return -(-size // step)
