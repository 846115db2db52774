"""Each Triton kernel gives what the reference gives."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from .support import DEVICE, DTYPES, INTERPRETED, triton

# isort: split
from rayform.kernels.batch import NO_TOKEN, NOT_A_NUMBER, SAMPLING_ROW, Batch, StateBatch
from rayform.kernels.cuda import cases, check, tuning
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.check import TOLERANCES, error_of
from rayform.kernels.cuda.fallback import fall_back
from rayform.kernels.quantized import Scheme
from rayform.kernels.reference import Kernels
from rayform.kernels.specs import Activation, Attention, Rotary

from .specs import delta_net, mamba, routing, short_convolution

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on infinities.
]

# No size is a power of two, so that every edge is masked.
SPECS = [
    Attention(6, 2, 24, 0.2),
    Activation(),
    routing(37, 2),
    short_convolution(520),
    delta_net(1, 2, 12, 20),
    mamba(1, 2, 12, 20),
]
# test_bfloat16.py runs the large ones.
CASES = [(name, case) for name, case in check.cases_for(80, 5003, SPECS) if name not in check.LARGE_CASES]
TUNED, REFERENCE = CudaKernels(DEVICE, torch.float32), Kernels(DEVICE, torch.float32)


def assert_matches(case, kernels=TUNED, **arguments):
    assert error_of(partial(case, **arguments), kernels) <= TOLERANCES[kernels.dtype]


# The interpreter is slow, so it leaves 16 bits to test_bfloat16.py and the tests below.
@pytest.mark.parametrize("dtype", DTYPES[:1] if INTERPRETED else DTYPES, ids=str)
@pytest.mark.parametrize("case", [pytest.param(case, id=name) for name, case in CASES])
def test_matches_the_reference(case, dtype):
    assert_matches(case, CudaKernels(DEVICE, dtype))


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(Attention(1, 1, 32, 0.2, window=50), id="window shorter than the prefix"),
        pytest.param(Attention(2, 1, 16, 1.0, window=150, softcap=2.0, bidirectional=True), id="softcap, both ways"),
        pytest.param(Attention(1, 1, 16, 0.3, chunk=104), id="chunks"),
        pytest.param(Attention(3, 1, 52, 0.1, latent=40), id="latent"),
    ],
)
def test_kinds_of_attention(layer):
    assert_matches(cases.attention, CudaKernels(DEVICE, torch.float16), layer=layer)


@pytest.mark.parametrize(
    ("layer", "chunks"),
    [
        pytest.param(Attention(1, 1, 16, 0.25), [(2100, 17)], id="more blocks than are read at once"),
        pytest.param(Attention(1, 1, 16, 0.25, window=5), [(60, 140)], id="passed blocks in a gap"),
        pytest.param(Attention(2, 1, 512, 0.05), [(30, 17), (300, 1)], id="heads of 512"),
        pytest.param(Attention(2, 1, 576, 0.05, latent=512), [(30, 17), (300, 1)], id="DeepSeek's heads"),
    ],
)
def test_edges_of_attention(layer, chunks):
    assert_matches(cases.attention, CudaKernels(DEVICE, torch.float16), layer=layer, chunks=chunks)


@pytest.mark.parametrize(
    "activation",
    [Activation("gelu_tanh"), Activation("relu2", gated=False), Activation("swiglu_oai", alpha=1.702, limit=2)],
    ids=lambda activation: activation.function,
)
def test_kinds_of_activation(activation):
    assert_matches(cases.activations, size=24, activation=activation)
    assert_matches(cases.experts, CudaKernels(DEVICE, torch.float16), size=24, activation=activation, per_token=1)


ROUTINGS = [
    pytest.param(routing(5, 1, "sigmoid", normalized=False), id="sigmoid"),
    pytest.param(routing(6, 3, normalized=False, biased=True), id="biased softmax"),
    pytest.param(routing(15, 4, "sigmoid", biased=True, groups=3, kept_groups=2), id="biased groups"),
    pytest.param(routing(20, 2, groups=5, kept_groups=1), id="groups"),
]


@pytest.mark.parametrize("rules", ROUTINGS)
def test_kinds_of_routing(rules):
    assert_matches(cases.routes, size=24, routing=rules)


@pytest.mark.parametrize("rules", ROUTINGS)
def test_rows_that_are_not_numbers_choose_distinct_real_experts(rules):
    trial, count = cases.Trial(TUNED, torch.float32), len(rules.scales)
    rules = replace(rules, scales=trial.floats(count), bias=None if rules.bias is None else trial.floats(count))
    inputs = trial.normal(4, 16)
    inputs[0], inputs[1, 0], inputs[2], inputs[3] = math.nan, math.inf, -math.inf, 0
    for row in TUNED.route(inputs, TUNED.pack(trial.matrix(count, 16)), rules)[0].tolist():
        assert len(set(row) & set(range(count))) == rules.per_token


@pytest.mark.parametrize("router_dtype", [torch.float16, torch.float32], ids=str)
def test_the_router_tells_apart_scores_that_float16_would_tie(router_dtype):
    kernels, matrix = CudaKernels(DEVICE, torch.float16), torch.zeros(3, 16, dtype=router_dtype, device=DEVICE)
    matrix[:, 0], matrix[2, 1] = 8, 2**-10
    inputs = torch.ones(1, 16, dtype=torch.float16, device=DEVICE)
    rules = replace(routing(3, 1), scales=torch.ones(3, device=DEVICE))
    assert kernels.route(inputs, kernels.pack(matrix), rules)[0].tolist() == [[2]]


def test_grouping_takes_more_pairs_than_it_has_lanes(monkeypatch):
    monkeypatch.setattr(tuning, "GROUPING_LANES", 32)
    assert_matches(cases.experts, size=16, activation=Activation(), per_token=3)


@pytest.mark.parametrize("layer", [delta_net(2, 4, 12, 20), mamba(2, 4, 12, 20, limits=(0.2, 0.5))])
def test_heads_share_keys_and_split_their_states(monkeypatch, layer):
    monkeypatch.setattr(tuning, "STATE_WORDS", 256)
    assert_matches(cases.recurrence, layer=layer, runs=[(0, [1, 0]), (2, [2])])


def test_copies_keep_their_order():
    rng = np.random.default_rng(0)
    for count in (0, 2, 2, 3, 3, 5, 8, 20):
        lengths = rng.integers(1, 9, count)
        ranges = [(*(rng.permutation(6)[:2] * 16 + rng.integers(8, size=2)), length) for length in lengths]
        before = torch.from_numpy(rng.integers(256, size=96 * 16, dtype=np.uint8))
        actual, expected = (before.to(DEVICE, copy=True) for _ in range(2))
        for kernels, memory in ((TUNED, actual), (REFERENCE, expected)):
            kernels.copy_blocks(memory, [tuple(16 * int(unit) for unit in own) for own in ranges])
        assert torch.equal(actual, expected)


def test_blocks_and_states_may_lie_beyond_32_bits():
    """On a CPU, the pages that nothing touches take no memory."""
    kernels, layer, stride = CudaKernels(DEVICE, torch.float16), Attention(1, 1, 16, 0.25), 2**30 + 16
    trial = cases.Trial(kernels, torch.float16)
    memory = torch.empty(2 * stride + 2**12, device=DEVICE)
    recurrent, inputs, outputs = cases.random_recurrence(trial, mamba(1, 1, 4, 4))
    qkv, projected, results = trial.normal(3, 48), trial.normal(1, inputs), []
    for own_stride in (2**11, stride):
        cache = memory.view(torch.float16).as_strided((3, 2, 64, 1, 16), (own_stride, 1024, 16, 16, 1))
        plan, out = (
            kernels.plan(Batch(np.arange(3), np.array([0, 3]), np.array([[2]], np.int32))),
            trial.unwritten(3, 16),
        )
        kernels.store(qkv, layer, Rotary(), cache, plan)
        kernels.attend(qkv, layer, cache, plan, out)
        results.append([out, cache[2, :, :3].clone()])

        states = memory.as_strided((3, kernels.state_size(recurrent)), (own_stride, 1))
        states[2] = 1
        plan, out = (
            kernels.plan_states(StateBatch(np.arange(2), np.array([2]), np.array([2]))),
            trial.unwritten(1, outputs),
        )
        kernels.recur(projected, recurrent, states, plan, out)
        results[-1] += [out, states[2].clone()]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("spoil", [lambda out: out[2].mul_(1.01), lambda out: out[0, :1].fill_(torch.nan)])
def test_the_check_notices_one_wrong_row(monkeypatch, spoil):
    class Spoiled(CudaKernels):
        def rms_norm(self, inputs, norm, out):
            super().rms_norm(inputs, norm, out)
            spoil(out)

        def penalize(self, *arguments):
            raise RuntimeError("no compiler")

    monkeypatch.setattr(
        check, "cases_for", lambda *_: [case for case in CASES if case[0] in ("norms", "rows", "penalties")]
    )
    faults = check.find_faults(Spoiled(DEVICE, torch.float32), 80, 50, SPECS)
    assert faults.pop("norms").startswith("norms is off by") and faults == {"penalties": "RuntimeError: no compiler"}


@pytest.mark.parametrize(
    ("name", "case"),
    check.cases_for(
        128, 300, [*SPECS, Attention(2, 2, 16, 0.25, bidirectional=True, cached=False), Scheme("fp8", 128)]
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fallback_replaces_every_kernel_of_its_case(monkeypatch, name, case):
    kernels = CudaKernels(DEVICE, torch.float32)
    fall_back(kernels, name)
    if "experts" in name:  # The reference multiplies each expert as a dense layer, which has its own case.
        fall_back(kernels, "activations")
    if name == "fp8_products":  # Its weights are unpacked instead, which test_fp8.py shows.
        fall_back(kernels, "quantized_products")
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda kernel, grid: pytest.fail(kernel.__name__))
    assert_matches(case, kernels)


def draw_on_both(logits, settings):
    keys = np.random.default_rng(1).integers(2**64, size=len(logits), dtype=np.uint64)
    rows = np.array([(key, *own) for key, own in zip(keys, settings, strict=True)], SAMPLING_ROW)
    return [kernels.sample(logits.to(DEVICE, copy=True), rows) for kernels in (TUNED, REFERENCE)]


@pytest.mark.parametrize("coarse", [False, True], ids=["distinct", "ties"])
def test_draws_are_those_of_the_reference(monkeypatch, coarse):
    monkeypatch.setattr(tuning, "SAMPLING_LANES", 128)  # So that the top k share lanes, and outnumber them.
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
