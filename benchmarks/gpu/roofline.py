"""The least time in which the device could serve a load, from rates that are measured on it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional

from .workloads import CONCURRENCY, Load


class Work(NamedTuple):
    flops: float
    values: float
    """The amount of memory that is read, counted in 16-bit values."""
    fp8_flops: float
    """The part of `flops` that multiplies FP8 weights."""


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    fp8_flops_per_second: float
    """The same, on a device without FP8 tensor cores."""
    bytes_per_second: float
    value_bytes: int

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype, side: int) -> Self:
        """On random values, since a GPU multiplies zeros faster. The copy is far larger than any cache."""
        left, right = torch.randn(2, side, side, dtype=dtype, device=device)
        source, target = torch.randn(2, 16 * side * side, dtype=dtype, device=device)
        seconds = fp8_seconds = _seconds(lambda: left @ right, device)
        if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
            first, second = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn).T
            scale = torch.ones(1, device=device), functional.ScalingType.TensorWise
            fp8_seconds = _seconds(lambda: functional.scaled_mm(first, second, *scale, *scale), device)
        return cls(
            2 * side**3 / seconds,
            2 * side**3 / fp8_seconds,
            2 * source.nbytes / _seconds(lambda: target.copy_(source), device),
            dtype.itemsize,
        )

    def seconds(self, shape: dict[str, Any], load: Load) -> float:
        flops, values, fp8_flops = work(shape, load)
        computing = (flops - fp8_flops) / self.flops_per_second + fp8_flops / self.fp8_flops_per_second
        return max(computing, values * self.value_bytes / self.bytes_per_second)


def work(shape: dict[str, Any], load: Load) -> Work:
    """Count a load's work. A shared prefix is computed once and read once a step, and steps are full."""
    layers, width, size = shape["num_hidden_layers"], shape["hidden_size"], shape["head_dim"]
    queries, keys = shape["num_attention_heads"] * size, shape["num_key_value_heads"] * size
    experts, chosen = shape.get("num_experts", 1), shape.get("num_experts_per_tok", 1)
    expert = 3 * width * (shape.get("moe_intermediate_size") or shape["intermediate_size"])
    recurrent = shape.get("layer_types", []).count("linear_attention")
    attending, head = layers - recurrent, width * shape["vocab_size"]
    projections, states = attending * 2 * width * (queries + keys), 0
    if recurrent:
        heads, key_size = shape["linear_num_value_heads"], shape["linear_key_head_dim"]
        own_keys, values = shape["linear_num_key_heads"] * key_size, heads * shape["linear_value_head_dim"]
        projections += attending * width * queries  # Its attention has a gate.
        projections += recurrent * width * (2 * own_keys + 3 * values + 2 * heads)
        states = recurrent * values * key_size

    computed = load.own + load.answer - 1
    tokens = load.shared + load.requests * computed
    scores = load.shared**2 / 2 + load.requests * computed * (load.shared + computed / 2)
    products = 2 * tokens * (projections + layers * chosen * expert)
    flops = products + 4 * attending * scores * queries + 2 * head * load.requests * load.answer

    batch = min(load.requests, CONCURRENCY)
    busy_experts = experts * (1 - (1 - chosen / experts) ** batch)  # If the router spreads tokens evenly.
    cached = load.shared + batch * (load.own + load.answer / 2)
    method = shape.get("quantization_config", {}).get("quant_method")
    weights = (projections + layers * busy_experts * expert) * {None: 16, "fp8": 8, "awq": 4}[method] / 16
    each_step = weights + head + attending * 2 * keys * cached + 4 * batch * states  # In float32, read and written.
    return Work(flops, each_step * load.requests * load.answer / batch, products * (method == "fp8"))


def _seconds(operation: Callable[[], Any], device: torch.device) -> float:
    def mean_of_five() -> float:
        start = time.perf_counter()
        for _ in range(5):
            operation()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / 5

    mean_of_five()
    return statistics.median(mean_of_five() for _ in range(5))
