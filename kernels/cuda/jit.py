"""A typed wrapper of `triton.jit`, and helpers for tile and grid sizes."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any]) -> Any:
    """Make `function` a Triton kernel that is not specialized on arguments whose names end in `_count`.

    Triton recompiles for each dtype and constexpr, and for an integer that is 1 or a multiple of 16. So pass values
    that vary between steps in a tensor or in a `_count` argument.
    """
    counts = [name for name in inspect.signature(function).parameters if name.endswith("_count")]
    return triton.jit(function, do_not_specialize=counts)


def padded(size: int, least: int = 16) -> int:
    """Round `size` up to a power of two of at least `least`. The default is enough for a matrix instruction."""
    return max(least, 1 << (size - 1).bit_length())


def cdiv(size: int, step: int) -> int:
    """Divide, rounding up. `triton.cdiv` is slower: it spends microseconds unwrapping its arguments."""
    return -(-size // step)
