"""Elementwise functions that several kernels share. They take and give float32."""

import triton.language as tl

from .jit import jit


@jit
def activated(values: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Apply the activation function named FUNCTION to `values`. None leaves them unchanged."""
    if FUNCTION == "silu":
        values *= tl.sigmoid(values)
    elif FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * values)
    elif FUNCTION == "gelu_tanh":
        values *= tl.sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    elif FUNCTION == "relu2":
        values = tl.where(values < 0, 0.0, values * values)
    elif FUNCTION == "sigmoid":
        values = tl.sigmoid(values)
    else:
        tl.static_assert(FUNCTION is None)
    return values


@jit
def gated(
    values: tl.tensor, gates: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Multiply `values` by the activation of `gates`. Only "swiglu_oai", a clamped variant, uses ALPHA and LIMIT."""
    if FUNCTION == "swiglu_oai":
        gates = tl.minimum(gates, LIMIT)
        values = gates * tl.sigmoid(ALPHA * gates) * (tl.minimum(tl.maximum(values, -LIMIT), LIMIT) + 1)
    else:
        values *= activated(gates, FUNCTION)
    return values


@jit
def tanh(values: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * values) - 1


@jit
def softplus(values: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(values))
    # Triton has no portable log1p. Where 1 + small would round too much, three terms of the series are exact.
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(values, 0.0) + tl.where(small < 2.0**-7, series, tl.log(1 + small))
