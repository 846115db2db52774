"""The self-check in bfloat16: on a real GPU, or in the strict interpreter with the tiles of an H100."""

from functools import partial

import pytest
import torch

from .support import DEVICE, triton

# isort: split
from rayform.kernels.cuda import cases, check, tuning
from rayform.kernels.cuda.quantized_cases import quantized_experts, quantized_products
from rayform.kernels.quantized import Scheme
from rayform.kernels.specs import Activation, Attention

from .specs import delta_net, mamba, routing, short_convolution

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on infinities.
]

LAYER = Attention(2, 1, 128, 128**-0.5)
SPECS = [LAYER, Activation(), routing(8, 2), short_convolution(64), delta_net(1, 1, 16, 16), mamba(1, 1, 16, 16)]
CASES = [
    *(case for _, case in check.cases_for(80, 300, SPECS)),
    partial(quantized_products, size=128, scheme=Scheme("int4", 64, has_zeros=True)),
    partial(quantized_experts, size=128, scheme=Scheme("fp8", 64), activation=Activation()),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.func.__name__)
def test_matches_the_reference(kernels, case):
    assert check.error_of(case, kernels) <= check.TOLERANCES[torch.bfloat16]


def test_the_self_check_has_a_long_prompt_in_the_plan_of_a_graph(kernels, monkeypatch):
    plans = []
    monkeypatch.setattr(kernels, "store", lambda *_: None)
    monkeypatch.setattr(kernels, "attend", lambda qkv, layer, cache, plan, *_: plans.append(plan))
    for _, case in check.cases_for(80, 300, [LAYER]):
        if "layer" in case.keywords:
            case(cases.Trial(kernels, torch.bfloat16))
    [plan] = [plan for plan in plans if plan.is_fixed]
    assert (plan.batch.positions > 2048).sum() > 128
    assert plan.wide_tiles[0] > plan.wide_room and plan.narrow_tiles[0] > plan.narrow_room


def test_logits_are_not_rounded_to_bfloat16(kernels):
    matrix, inputs = torch.zeros(16, 16, device=DEVICE), torch.ones(1, 16, dtype=torch.bfloat16, device=DEVICE)
    matrix[:, 0], matrix[:, 1] = 20, torch.arange(16) / 256
    logits = torch.empty(1, 16, device=DEVICE)
    kernels.masked_linear(inputs, kernels.pack(matrix.bfloat16(), inputs[0]), None, logits)
    assert logits[0].tolist() == [21 + step / 256 for step in range(16)]


def test_the_self_check_uses_every_default_tile_of_the_experts(kernels, monkeypatch):
    used = set()
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: None)
    monkeypatch.setattr(kernels.gpu.tuner, "launch", lambda shape, default, *_: used.add(default))
    for name, case in check.cases_for(16, 16, [Activation(), routing(128, 8)]):
        if "experts" in name:
            case(cases.Trial(kernels, kernels.dtype))
    tile = partial(tuning.experts_tile, kernels.gpu, kernels.dtype)
    assert used == {tile(pairs, gated=gated) for pairs in range(1, 2000) for gated in (False, True)}
