"""The reference kernels, with the traits of the tuned ones on which tests of the engine rely. Nothing is compiled."""

import math

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rayform.kernels.cpu.backend import CpuKernels
from rayform.kernels.reference import Kernels

GRID = 2.0**20


def on_grid(value):
    return value.double().mul(GRID).round_().div_(GRID) if isinstance(value, torch.Tensor) else value


class ExactSums(TorchFunctionMode):
    """torch orders a sum by the shape of its batch. On a grid, float64 adds exactly, so the order does not show."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (functional.linear, torch.einsum):
            return function(*map(on_grid, args)).to(args[1].dtype)
        if function is torch.Tensor.softmax:
            weights = on_grid((args[0] - args[0].amax(-1, keepdim=True)).double().exp())
            return (weights / weights.sum(-1, keepdim=True)).float()
        if function is functional.silu:
            return on_grid(function(args[0].double())).to(args[0].dtype)
        return function(*args, **kwargs or {})


def exactly(method):
    def run(*args):
        with ExactSums():
            method(*args)

    return run


class PlainKernels(Kernels):
    """A row gets the same bits in any batch, a block takes as many bytes, and as many tokens are free."""

    free_tokens = CpuKernels.free_tokens
    linear, add_linear = map(exactly, (Kernels.linear, Kernels.add_linear))

    def __init__(self, dtype, threads, has_narrow_cache=False):
        super().__init__(torch.device("cpu"), dtype)

    def block_shape(self, layer):
        *heads, _ = super().block_shape(layer)
        return *heads, math.prod(CpuKernels.block_shape(self, layer)) // math.prod(heads)

    def store(self, qkv, layer, rotary, cache, plan):
        super().store(qkv, layer, rotary, None if cache is None else cache[..., : layer.head_size], plan)

    def store_latent(self, queries, keys, layer, rotary, cache, plan):
        super().store_latent(queries, keys, layer, rotary, cache[..., : layer.head_size], plan)

    def _attend(self, qkv, layer, cache, plan, out, sinks, biases):
        with ExactSums():
            super()._attend(qkv, layer, cache[..., : layer.head_size], plan, out, sinks, biases)
