"""SIMD activation functions. A kernel gets its function as data, a "curve", so that it is compiled only once."""

import math
from functools import cache

import numpy as np

from .jit import Array, helper
from .simd import LOG2_E, Vector, exp2, maximum, splat, where

_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "swiglu_oai", "softcap")
_SILU, _GELU, _GELU_TANH, _RELU2, _SIGMOID, _SWIGLU_OAI, _SOFTCAP = range(len(_FUNCTIONS))
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@cache
def curve_of(function: str, alpha: float = 1, limit: float = math.inf) -> Array:
    """Encode an activation function and its parameters as an array for the kernels. `limit` is "softcap"'s cap."""
    return np.array([_FUNCTIONS.index(function), alpha, limit], np.float32)


@helper
def apply_gate(values: Vector, gates: Vector, curve: Array) -> Vector:
    if curve[0] == _SILU:
        return times_sigmoid(gates * values, gates)
    if curve[0] == _SWIGLU_OAI:
        alpha, limit = curve[1], curve[2]
        gates = where(gates > limit, limit, gates)
        values = where(values > limit, limit, maximum(-limit, values))
        return times_sigmoid(gates * (values + 1.0), gates * alpha)
    return activate(gates, curve) * values


@helper
def activate(values: Vector, curve: Array) -> Vector:
    if curve[0] == _GELU:
        return _gelu(values)
    if curve[0] == _RELU2:
        positive = maximum(0.0, values)
        return positive * positive
    if curve[0] == _SOFTCAP:
        return _tanh(values / curve[2]) * curve[2]
    slopes = values * (values * values * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE) if curve[0] == _GELU_TANH else values
    return times_sigmoid(splat(1.0) if curve[0] == _SIGMOID else values, slopes)


@helper
def _gelu(values: Vector) -> Vector:
    """Compute GELU as max(x, 0) - |x| * P(Z > |x|), within 1e-6, from a minimax fit of that tail's log2."""
    sizes = maximum(values, 0.0 - values)
    series = ((sizes * -0.00048811722 + 0.00719880539) * sizes - 0.0521468027) * sizes - 0.459595711
    return maximum(0.0, values) - sizes * exp2((series * sizes - 1.15100058) * sizes - 1.0)


@helper
def times_sigmoid(factors: Vector, values: Vector) -> Vector:
    return factors / (exp2(values * -LOG2_E) + 1.0)


@helper
def _tanh(values: Vector) -> Vector:
    squares = values * values
    # Near zero, the exponential's form cancels its own digits. The series also passes a NaN on.
    series = values * (1.0 + squares * (-1 / 3 + squares * (2 / 15 + squares * (-17 / 315 + squares * (62 / 2835)))))
    return where(squares > 1 / 16, 1.0 - 2.0 / (exp2(values * (2 * LOG2_E)) + 1.0), series)


@helper
def softplus(values: Vector) -> Vector:
    """Compute softplus as max(x, 0) + log1p(y), where y = exp(-|x|), by the series of 2 atanh(y / (2 + y))."""
    small = exp2(maximum(values, 0.0 - values) * -LOG2_E)
    ratios = small / (small + 2.0)
    series = splat(0.0)
    for power in range(15, 0, -2):
        series = series * (ratios * ratios) + 2 / power
    return maximum(0.0, values) + ratios * series
