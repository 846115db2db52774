"""The CPU's recurrent layers against the torch reference."""

import math

import numpy as np
import pytest
import torch

from rayform.kernels.batch import NO_STATE, StateBatch
from rayform.kernels.specs import Convolution, DeltaNet, Mamba, Norm, ShortConvolution

from .support import REFERENCE, arena

pytestmark = pytest.mark.slow


def convolution(taps, channels):
    return Convolution(torch.randn(taps, channels) / 2, torch.randn(channels) / 4)


def short(taps, channels):
    """A layer, and the widths of its rows and of its results."""
    return ShortConvolution(convolution(taps, channels)), 3 * channels, channels


def delta_net(key_heads, heads, key_size, size, decay=1.0):
    channels, norm = 2 * key_heads * key_size + heads * size, Norm(1 + torch.randn(size) / 8, 1e-6)
    rates = -decay * torch.logspace(-2, 1, heads), torch.randn(heads)
    layer = DeltaNet(convolution(4, channels), key_heads, heads, key_size, size, *rates, norm)
    return layer, channels + heads * size + 2 * heads, heads * size


def mamba(groups, heads, state_size, size, limits=(0, math.inf), decay=1.0):
    channels, rates = (
        2 * groups * state_size + heads * size,
        (-decay * torch.logspace(-2, 1, heads), torch.randn(heads) - 2),
    )
    layer = Mamba(convolution(4, channels), groups, heads, state_size, size, *rates, limits, torch.randn(heads))
    return layer, channels + heads * size + heads, heads * size


LAYERS = [
    pytest.param(lambda: short(3, 40), id="short"),
    pytest.param(lambda: short(4, 1100), id="wide short"),
    pytest.param(lambda: delta_net(2, 4, 128, 128), id="delta net"),
    pytest.param(lambda: delta_net(1, 3, 10, 72), id="ragged delta net"),
    pytest.param(lambda: mamba(1, 12, 128, 64), id="mamba"),
    pytest.param(lambda: mamba(2, 6, 20, 8, (0.05, 0.3)), id="ragged mamba"),
]


def run(kernels, made, steps):
    """A step lists sequences as (rows, source, {token: target}). Returns each one's results."""
    layer, _, width = made
    states, results = arena(6, (kernels.state_size(layer),), torch.float32), []
    for step in steps:
        lengths = [len(rows) for rows, _, _ in step]
        targets = [kept.get(token, NO_STATE) for rows, _, kept in step for token in range(len(rows))]
        batch = StateBatch(np.cumsum([0, *lengths]), np.array([source for _, source, _ in step]), np.array(targets))
        out = torch.empty(len(targets), width)
        kernels.recur(torch.cat([rows for rows, _, _ in step]), layer, states, kernels.plan_states(batch), out)
        results += out.split(lengths)
    return results


def assert_near(actual, expected, dtype):
    """A result is a sum of terms that cancel, so its error is measured against the size of its row."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (2e-5 if dtype == torch.float32 else 0.1)
    assert errors.mean() < (2e-6 if dtype == torch.float32 else 8e-3)


@pytest.mark.parametrize("make", LAYERS)
def test_prefill_snapshots_forks_and_decodes(tuned, make):
    made = make()

    def rows(count):
        return torch.randn(count, made[1])

    steps = [
        [(rows(37), NO_STATE, {20: 1, 31: 2, 36: 0}), (rows(1), NO_STATE, {0: 3})],
        [(rows(1), 0, {0: 0}), (rows(19), 1, {18: 4}), (rows(14), 1, {2: 5}), (rows(2), 2, {}), (rows(16), 3, {15: 3})],
        *([(rows(1), slot, {0: slot}) for slot in range(6)] for _ in range(3)),
    ]
    assert_near(torch.cat(run(tuned, made, steps)), torch.cat(run(REFERENCE, made, steps)), tuned.dtype)


@pytest.mark.parametrize("make", LAYERS)
def test_the_same_bits_however_a_sequence_is_cut_and_whatever_is_beside_it(tuned, make):
    made = make()
    rows, others = torch.randn(2, 70, made[1])
    (whole,) = run(tuned, made, [[(rows, NO_STATE, {})]])
    chunks = rows.split([1, 2, 12, 1, 1, 30, 1, 22])
    steps = [
        [
            (others[: index + 1], NO_STATE, {}),
            (chunk, index // 2 if index else NO_STATE, {len(chunk) - 1: (index + 1) // 2}),
        ]
        for index, chunk in enumerate(chunks)
    ]
    assert torch.equal(torch.cat(run(tuned, made, steps)[1::2]), whole)


@pytest.mark.parametrize("make", [lambda: delta_net(1, 1, 32, 16, 1e-3), lambda: mamba(1, 1, 32, 16, decay=1e-2)])
def test_rounding_does_not_pile_up_in_a_long_memory(tuned, make):
    made = make()
    steps = [[(torch.randn(3000, made[1]), NO_STATE, {})]]
    assert_near(run(tuned, made, steps)[0][-200:], run(REFERENCE, made, steps)[0][-200:], tuned.dtype)
