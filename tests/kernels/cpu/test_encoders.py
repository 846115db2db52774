"""The CPU's kernels for encoders against the torch reference."""

import numpy as np
import pytest
import torch

from rayform.kernels.batch import BLOCK_SIZE, Batch
from rayform.kernels.specs import Activation, Attention, LayerNorm

from .support import REFERENCE, assert_close

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(12))
def test_attention_within_texts(tuned, seed):
    rng = np.random.default_rng(seed)
    lengths, heads, size = rng.choice([1, 5, 16, 17, 64, 241, 500], 3), int(rng.integers(1, 4)), [8, 32, 40][seed % 3]
    layer = Attention(heads, heads, size, size**-0.5, [None, 1, 9, 65][seed % 4], bidirectional=True, cached=False)
    qkv, turns = torch.randn(lengths.sum(), 3 * heads * size), torch.randn(lengths.sum(), size // 2)
    angles = torch.stack([turns.cos(), turns.sin()], 1) if seed < 6 else None
    biases = None if seed < 6 else torch.randn(heads, 2 * (lengths.max() + BLOCK_SIZE) + 1)
    outputs = [torch.full((len(qkv), heads * size), torch.nan, dtype=each.dtype) for each in (tuned, REFERENCE)]
    for kernels, out in zip((tuned, REFERENCE), outputs, strict=True):
        plan = kernels.plan(Batch.of_texts(lengths, layer.window))
        kernels.attend_within(qkv.clone(), layer, angles, biases, plan, out)
    assert_close(*outputs, tuned.dtype)


def test_layer_norm(tuned):
    inputs, norm = torch.randn(5, 41) + 10, LayerNorm(torch.randn(41), torch.randn(41), 1e-12)
    actual, expected = torch.empty(5, 41, dtype=tuned.dtype), torch.empty(5, 41)
    tuned.layer_norm(inputs, norm, actual)
    REFERENCE.layer_norm(inputs, norm, expected)
    assert_close(actual, expected, tuned.dtype)


def test_gelu_over_its_whole_range(tuned):
    inputs = torch.cat([torch.linspace(-12, 12, 1996), torch.tensor([-1e30, -1e4, 1e4, 1e30])]).view(-1, 2)
    inputs, out = inputs.to(tuned.dtype), torch.empty(1000, 2, dtype=tuned.dtype)
    tuned.linear(inputs, tuned.pack(torch.eye(2, dtype=tuned.dtype), None, Activation("gelu", gated=False)), out)
    assert_close(out, torch.nn.functional.gelu(inputs.float()), tuned.dtype)
