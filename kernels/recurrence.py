"""Reference recurrent layers in plain torch, run token by token.

A sequence's state is its convolution's last inputs, followed by the recurrent matrix.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from .batch import NO_STATE, StateBatch
from .specs import Convolution, DeltaNet, Mamba, Recurrence, ShortConvolution


def state_size(layer: Recurrence) -> int:
    size = layer.convolution.weight[1:].numel()
    if isinstance(layer, DeltaNet):
        size += layer.heads * layer.key_size * layer.head_size
    elif isinstance(layer, Mamba):
        size += layer.heads * layer.state_size * layer.head_size
    return size


def recur(projected: Tensor, layer: Recurrence, states: Tensor, batch: StateBatch, out: Tensor) -> None:
    split = layer.convolution.weight[1:].numel()
    for source, (start, end) in zip(batch.sources, itertools.pairwise(batch.starts), strict=True):
        state = states.new_zeros(states.shape[1]) if source == NO_STATE else states[source].clone()
        history, matrix = state[:split], state[split:]
        for token in range(start, end):
            row = projected[token].float()
            if isinstance(layer, ShortConvolution):
                before, after, inputs = row.chunk(3)
                out[token] = after * _convolve(before * inputs, layer.convolution, history)
            else:
                channels = len(layer.convolution.bias)
                row = torch.cat(
                    [functional.silu(_convolve(row[:channels], layer.convolution, history)), row[channels:]]
                )
                out[token] = (
                    _delta_rule(row, layer, matrix) if isinstance(layer, DeltaNet) else _scan(row, layer, matrix)
                )
            if batch.targets[token] != NO_STATE:
                states[batch.targets[token]] = state


def _convolve(inputs: Tensor, convolution: Convolution, history: Tensor) -> Tensor:
    taps = torch.cat([history, inputs]).view_as(convolution.weight)
    history.copy_(taps[1:].flatten())
    return (taps * convolution.weight).sum(0) + convolution.bias


def _delta_rule(row: Tensor, layer: DeltaNet, matrix: Tensor) -> Tensor:
    heads, keys_width, values_width = layer.heads, layer.key_heads * layer.key_size, layer.heads * layer.head_size
    queries, keys, values, gates, rates, steps = row.split([keys_width] * 2 + [values_width] * 2 + [heads] * 2)
    queries, keys = (_unit(_for_each_head(vectors, layer.key_heads, heads)) for vectors in (queries, keys))
    state = matrix.view(heads, layer.key_size, layer.head_size)
    state *= torch.exp(layer.decay * functional.softplus(steps + layer.step_bias))[:, None, None]
    errors = values.view(heads, -1) - (keys[:, :, None] * state).sum(1)
    state += keys[:, :, None] * (rates.sigmoid()[:, None] * errors)[:, None]
    results = (queries[:, :, None] * state).sum(1) * layer.key_size**-0.5
    normed = functional.rms_norm(results, [layer.head_size], layer.norm.scale, layer.norm.epsilon)
    return normed.flatten() * functional.silu(gates)


def _scan(row: Tensor, layer: Mamba, matrix: Tensor) -> Tensor:
    heads, width, groups_width = layer.heads, layer.heads * layer.head_size, layer.groups * layer.state_size
    inputs, writes, reads, gates, steps = row.split([width, groups_width, groups_width, width, heads])
    writes, reads = (_for_each_head(vectors, layer.groups, heads) for vectors in (writes, reads))
    inputs, steps = inputs.view(heads, -1), functional.softplus(steps + layer.step_bias).clamp(*layer.step_limits)
    state = matrix.view(heads, layer.state_size, layer.head_size)
    state *= torch.exp(layer.decay * steps)[:, None, None]
    state += writes[:, :, None] * (steps[:, None] * inputs)[:, None]
    results = (reads[:, :, None] * state).sum(1) + layer.skip[:, None] * inputs
    gated: Tensor = results.flatten() * functional.silu(gates)
    return gated


def _for_each_head(vectors: Tensor, groups: int, heads: int) -> Tensor:
    return vectors.view(groups, -1).repeat_interleave(heads // groups, 0)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)
