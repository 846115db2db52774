"""Layers as the self-check gets them, with tensors that have only a shape."""

import math

import torch

from rayform.kernels.specs import Convolution, DeltaNet, Mamba, Norm, Routing, ShortConvolution


def shaped(*shape):
    return torch.empty(shape, device="meta")


def routing(count, per_token, function="softmax", *, normalized=True, biased=False, groups=1, kept_groups=1):
    return Routing(
        per_token, function, normalized, shaped(count), shaped(count) if biased else None, groups, kept_groups
    )


def convolution(taps, channels):
    return Convolution(shaped(taps, channels), shaped(channels))


def short_convolution(channels):
    return ShortConvolution(convolution(3, channels))


def delta_net(key_heads, heads, key_size, size):
    own = convolution(4, 2 * key_heads * key_size + heads * size)
    return DeltaNet(own, key_heads, heads, key_size, size, shaped(heads), shaped(heads), Norm(shaped(size), 1e-6))


def mamba(groups, heads, state_size, size, limits=(0, math.inf)):
    own = convolution(4, 2 * groups * state_size + heads * size)
    return Mamba(own, groups, heads, state_size, size, shaped(heads), shaped(heads), limits, shaped(heads))
