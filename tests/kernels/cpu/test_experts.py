"""The CPU's router and grouped products against the torch reference."""

import pytest
import torch

from rayform.kernels.cpu.matrix_unit import MatrixUnitKernels
from rayform.kernels.specs import Activation, Experts, Routing

from .support import REFERENCE, assert_close, needs_onednn, noise

pytestmark = pytest.mark.slow


def assert_routes_as_reference(tuned, count, routing):
    x, matrix, bias = noise(tuned, 50, 32), noise(tuned, count, 32) / 4, noise(tuned, count)
    actual = tuned.route(x, tuned.pack_router(matrix, bias), routing)
    expected = REFERENCE.route(x, REFERENCE.pack_router(matrix, bias), routing)
    assert torch.equal(actual[0].sort().values, expected[0].sort().values)
    assert_close(*(torch.zeros(50, count).scatter(1, *each) for each in (actual, expected)), torch.float32)


@pytest.mark.parametrize(
    ("count", "per_token", "function", "normalized", "biased", "groups"),
    [
        (32, 4, "softmax", True, False, (1, 1)),
        (5, 5, "softmax", False, False, (1, 1)),
        (16, 1, "sigmoid", False, False, (1, 1)),
        (100, 6, "sigmoid", True, True, (1, 1)),
        (72, 8, "sigmoid", True, True, (8, 3)),
    ],
)
def test_routing(tuned, count, per_token, function, normalized, biased, groups):
    bias = torch.randn(count) / 4 if biased else None
    assert_routes_as_reference(
        tuned, count, Routing(per_token, function, normalized, 1 + torch.rand(count), bias, *groups)
    )


@needs_onednn
def test_a_matrix_unit_routes_in_full_precision():
    assert_routes_as_reference(MatrixUnitKernels(threads=2), 32, Routing(4, "softmax", True, torch.ones(32)))


@pytest.mark.parametrize("groups", [(1, 1), (4, 2)])
def test_a_row_of_nans_still_gets_distinct_experts(tuned, groups):
    routing = Routing(3, "softmax", True, torch.ones(8), None, *groups)
    chosen, _ = tuned.route(noise(tuned, 1, 8) * torch.nan, tuned.pack_router(noise(tuned, 8, 8)), routing)
    assert len(set(chosen[0].tolist()) & set(range(8))) == 3


@pytest.mark.parametrize(
    ("tokens", "width", "activation", "biased", "first", "scales_inputs"),
    [
        (11, 32, Activation(), False, 0, False),
        (1, 72, Activation("swiglu_oai", alpha=1.702, limit=1), True, 1, False),
        (40, 32, Activation("relu2", gated=False), False, 2, False),
        (40, 32, Activation("gelu_tanh"), True, 0, True),
        (400, 2048, Activation(), False, 0, False),
    ],
)
def test_experts(tuned, tokens, width, activation, biased, first, scales_inputs):
    rows = 80 if activation.gated else 40
    x, up, down = noise(tuned, tokens, width), noise(tuned, 4, rows, width) / width**0.5, noise(tuned, 4, width, 40) / 8
    biases = [noise(tuned, 4, size) / 2 if biased else None for size in (rows, width)]
    shares, chosen = torch.rand(tokens, 6).topk(2)

    def run(kernels, taken):
        x_, up_, down_, *biases_ = (each if each is None else each.to(kernels.dtype) for each in (x, up, down, *biases))
        packed = kernels.pack_experts(up_, biases_[0], activation), kernels.pack_experts(down_, biases_[1])
        out = torch.ones(tokens, width)[taken]
        kernels.add_experts(x_[taken], Experts(*packed, first, 4, scales_inputs), chosen[taken], shares[taken], out)
        return out

    actual = run(tuned, slice(None))
    assert_close(actual, run(REFERENCE, slice(None)), tuned.dtype)
    assert torch.equal(run(tuned, slice(-1, None)), actual[-1:])


@pytest.mark.parametrize(("tokens", "heads", "inputs", "outputs"), [(1, 1, 2, 3), (19, 5, 24, 70)])
def test_a_matrix_for_each_head(tuned, tokens, heads, inputs, outputs):
    x, matrices = noise(tuned, tokens, heads * inputs), noise(tuned, heads, outputs, inputs) / 4
    expected = torch.empty(tokens, heads * outputs)
    REFERENCE.head_linear(x.float(), REFERENCE.pack_heads(matrices.float()), expected)
    for dtype in {torch.float32, tuned.dtype}:
        actual = torch.empty_like(expected, dtype=dtype)
        tuned.head_linear(x, tuned.pack_heads(matrices), actual)
        assert_close(actual, expected, dtype)


def test_a_router_in_float32_keeps_its_digits(tuned):
    """In bfloat16 the two rows are the same."""
    matrix, inputs = torch.ones(2, 8), torch.ones(1, 8, dtype=tuned.dtype)
    matrix[1] += 1e-3
    chosen, _ = tuned.route(inputs, tuned.pack_router(matrix), Routing(1, "softmax", True, torch.ones(2)))
    assert chosen.tolist() == [[1]]
