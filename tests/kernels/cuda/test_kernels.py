"""Each Triton kernel gives what the reference gives."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from .support import DEVICE, DTYPES

# isort: split
from rayform.kernels.batch import BLOCK_SIZE, NO_TOKEN, NOT_A_NUMBER, SAMPLING_ROW, Batch
from rayform.kernels.cuda import backend, check
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.check import TOLERANCES, Shapes, error_of
from rayform.kernels.reference import Attention, Kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.

# No size is a power of two, so that every edge is masked.
SHAPES = Shapes(
    Attention(6, 2, 24, 0.2), hidden_size=80, vocab_size=5003, experts=5, experts_per_token=2, inner_size=72
)
TUNED, REFERENCE = CudaKernels(DEVICE, torch.float32), Kernels(DEVICE, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", check.cases(SHAPES), ids=lambda case: case.__name__)
def test_matches_the_reference(case, dtype):
    assert error_of(case, CudaKernels(DEVICE, dtype), SHAPES) <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("layer", "rotation"),
    [
        pytest.param(Attention(1, 1, 32, 0.2, window=50), {"normed": False}, id="window shorter than the prefix"),
        pytest.param(Attention(2, 1, 16, 1.0, window=150, softcap=2.0), {"angles": 0}, id="softcap, no rotation"),
        pytest.param(Attention(1, 1, 160, 0.1), {"angles": 20}, id="large heads, partly rotated"),
    ],
)
def test_kinds_of_attention(layer, rotation):
    case = functools.partial(check.attention, **rotation)
    assert error_of(case, TUNED, replace(SHAPES, attention=layer)) <= TOLERANCES[torch.float32]


def test_attention_reads_nothing_that_an_earlier_owner_left_in_a_block():
    layer, positions = Attention(2, 1, 16, 0.25), np.arange(5)
    batch = Batch(positions, positions, np.array([0, 5]), np.array([[1]], np.int32), positions, [])
    results = []
    for kernels in (TUNED, REFERENCE):
        qkv = torch.randn(5, 64, generator=torch.manual_seed(0)).to(DEVICE)
        cache, out = torch.full((2, 2, BLOCK_SIZE, 1, 16), torch.nan, device=DEVICE), qkv.new_empty(5, 32)
        kernels.store(qkv, layer, None, cache, kernels.plan(batch))
        kernels.attend(qkv, layer, cache, kernels.plan(batch), out)
        results.append(out)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("spoil", [lambda out: out[3].mul_(1.01), lambda out: out[0, :1].fill_(torch.nan)])
def test_the_check_notices_one_wrong_row(spoil):
    class Spoiled(CudaKernels):
        def rms_norm(self, inputs, norm, out):
            super().rms_norm(inputs, norm, out)
            spoil(out)

    assert error_of(check.rms_norm, Spoiled(DEVICE, torch.float32), SHAPES) > TOLERANCES[torch.float32]


def draw_on_both(logits, settings):
    keys = np.random.default_rng(1).integers(2**64, size=len(logits), dtype=np.uint64)
    rows = np.array([(key, *own) for key, own in zip(keys, settings, strict=True)], SAMPLING_ROW)
    return [kernels.sample(logits.to(DEVICE, copy=True), rows) for kernels in (TUNED, REFERENCE)]


@pytest.mark.parametrize("coarse", [False, True], ids=["distinct", "ties"])
def test_draws_are_those_of_the_reference(monkeypatch, coarse):
    monkeypatch.setattr(backend, "_SAMPLING_LANES", 128)  # So that the top k share lanes, and outnumber them.
    settings = [
        (top_k, temperature, top_p, min_p)
        for top_k in (0, 1, 40, 200, 2**40)
        for temperature, top_p, min_p in ((1.5, 1, 0), (0.8, 0.7, 0), (3, 0.2, 0.1), (1, 1e-9, 0))
    ]
    logits = torch.randn(len(settings), 300, generator=torch.manual_seed(0))
    actual, expected = draw_on_both((logits * 2).round() if coarse else logits, settings)
    assert actual == expected


def test_draws_from_rows_that_are_not_all_numbers():
    logits = torch.full((5, 40), -math.inf)
    logits[1] = math.nan
    logits[2, [3, 9]] = torch.tensor([math.nan, -5.0])
    logits[3, [2, 7, 30]] = torch.tensor([1.0, math.inf, math.inf])
    logits[4, [5, 6]] = torch.tensor([-3e38, 3e38])
    for settings in ((0, 0, 1, 0), (5, 1, 0.9, 0), (0, 1e-30, 1, 0)):
        assert draw_on_both(logits, [settings] * 5) == [[NO_TOKEN, NOT_A_NUMBER, NOT_A_NUMBER, 7, 6]] * 2
