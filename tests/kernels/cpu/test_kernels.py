"""The tuned CPU kernels against the torch reference."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rayform.kernels.batch import NO_TOKEN, NOT_A_NUMBER, SAMPLING_ROW, mask_words
from rayform.kernels.cpu.backend import CpuKernels
from rayform.kernels.cpu.jit import HAS_AVX512
from rayform.kernels.cpu.matrix_unit import MatrixUnitKernels
from rayform.kernels.specs import Activation, Norm

from .support import REFERENCE, assert_close, needs_onednn, noise

pytestmark = pytest.mark.slow

ACTIVATIONS = [
    Activation(),
    Activation("gelu_tanh"),
    Activation("swiglu_oai", alpha=1.702, limit=0.7),
    *(Activation(function, gated=False) for function in ("silu", "gelu_tanh", "relu2", "sigmoid")),
]


def random_masks(rows, size, seed=0):
    generator = np.random.default_rng(seed)
    density = generator.choice([0, 0.002, 0.5, 1], size=(rows, 1))
    return np.packbits(generator.random((rows, mask_words(size) * 32)) < density, axis=1, bitorder="little").view("u4")


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (5, 48, 100), (7, 576, 64), (301, 1536, 200)])
def test_linear_layers(tuned, rows, inputs, outputs):
    x, matrix, bias = noise(tuned, rows, inputs), noise(tuned, 2 * outputs, inputs) / 32, noise(tuned, 2 * outputs)
    for name, activation in [("add_linear", None), ("linear", None), *(("linear", each) for each in ACTIVATIONS)]:
        weight, dtype = tuned.pack(matrix, bias, activation), tuned.dtype if activation else torch.float32
        expected = torch.randn(rows, weight.outputs)
        actual = expected.to(dtype, copy=True)
        getattr(tuned, name)(x, weight, actual)
        getattr(REFERENCE, name)(x.float(), REFERENCE.pack(matrix.float(), bias.float(), activation), expected)
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize(("size", "softcap"), [(31, None), (96, 30.0), (1001, 2.0), (4096, None)])
def test_masked_logits(tuned, size, softcap):
    x, matrix, masks = noise(tuned, 23, 32), noise(tuned, size, 32), random_masks(23, size)
    fused, separate, expected = torch.zeros(3, 23, size)
    REFERENCE.masked_linear(x.float(), REFERENCE.pack(matrix.float()), masks, expected, softcap)
    tuned.masked_linear(x, tuned.pack(matrix), masks, fused, softcap)
    tuned.masked_linear(x, tuned.pack(matrix), None, separate, softcap)
    tuned.apply_masks(separate, masks)
    assert_close(fused, expected, torch.float32)
    assert torch.equal(fused, separate)


@needs_onednn
def test_products_for_a_matrix_unit():
    tuned = MatrixUnitKernels(threads=2)
    x, matrix, bias = noise(tuned, 21, 64), noise(tuned, 100, 64) / 8, noise(tuned, 100)
    for name, activation, before, after in [
        ("linear", None, [], []),
        ("add_linear", None, [], []),
        ("masked_linear", None, [random_masks(21, 100)], [2.0]),
        *(("linear", each, [], []) for each in ACTIVATIONS),
    ]:
        weight, plain = tuned.pack(matrix, bias, activation), REFERENCE.pack(matrix.float(), bias.float(), activation)
        expected = torch.randn(21, weight.outputs)
        actual = expected.to(tuned.dtype if activation else torch.float32, copy=True)
        getattr(tuned, name)(x, weight, *before, actual, *after)
        getattr(REFERENCE, name)(x.float(), plain, *before, expected, *after)
        assert_close(actual, expected, tuned.dtype)


@pytest.mark.parametrize("groups", [1, 3])
def test_norms(tuned, groups):
    x, norm = torch.randn(9, 72), Norm(torch.randn(72), 1e-5, groups)
    actual, expected = torch.empty(9, 72, dtype=tuned.dtype), torch.empty(9, 72)
    tuned.rms_norm(x, norm, actual)
    REFERENCE.rms_norm(x, norm, expected)
    assert_close(actual, expected, tuned.dtype)

    actual, expected = torch.randn(9, 100).expand(2, -1, -1).clone()
    sums = x.expand(2, -1, -1).clone()
    for kernels, wide, out in zip((tuned, REFERENCE), (actual, expected), sums, strict=True):
        kernels.rms_norm(wide[:, 7:79], norm, wide[:, 7:79])
        kernels.add_rms_norm(x, norm, out, 0.5)
    assert_close(actual, expected, torch.float32)
    assert_close(*sums, torch.float32)


@pytest.mark.parametrize(("function", "gates"), [("sigmoid", 1), ("sigmoid", 40), ("silu", 40), ("gelu_tanh", 40)])
def test_gates_in_place_on_columns(tuned, function, gates):
    actual, x = noise(tuned, 9, 50), torch.randn(9, 60) * 3
    expected = actual.to(torch.float32, copy=True)
    for kernels, wide in (tuned, actual), (REFERENCE, expected):
        kernels.gate(wide[:, 3:43], x[:, 5 : 5 + gates], function, wide[:, 3:43])
    assert_close(actual, expected, tuned.dtype)


def test_gather_and_convert(tuned):
    x, narrow, taken = torch.randn(9, 72), torch.empty(9, 72, dtype=tuned.dtype), torch.empty(3, 72)
    tuned.convert(x, narrow)
    assert torch.equal(narrow, x.to(tuned.dtype))
    for scale in 1, 2.5:
        tuned.take_rows(narrow, torch.tensor([8, 0, 8]), taken, scale)
        assert torch.equal(taken, narrow[[8, 0, 8]].float() * scale)


@pytest.mark.parametrize("size", [5, 100, 5003])
def test_draws_are_those_of_the_reference(size):
    generator = np.random.default_rng(size)
    rows = np.zeros(400, SAMPLING_ROW)
    rows["noise_key"] = generator.integers(0, 2**64, len(rows), np.uint64)
    for field, values in {
        "temperature": [0, 0.01, 0.7, 1, 2],
        "top_k": [0, 0, 1, 4, 40, 10**6],
        "top_p": [1, 1, 0.95, 0.43, 1e-6],
        "min_p": [0, 0, 0.1, 1],
    }.items():
        rows[field] = generator.choice(values, len(rows))
    logits = torch.from_numpy(generator.normal(0, 3, (len(rows), size))).float()
    logits[::3] = logits[::3].round()  # Ties.
    REFERENCE.apply_masks(logits, random_masks(len(rows), size))
    logits[7, 2], logits[8, 1], logits[9], logits[10] = torch.inf, torch.nan, torch.nan, -torch.inf
    expected = REFERENCE.sample(logits.clone(), rows)
    assert CpuKernels(torch.float32, threads=2).sample(logits, rows) == expected
    assert expected[7:11] == [2, NOT_A_NUMBER, NOT_A_NUMBER, NO_TOKEN]


@pytest.mark.skipif(not HAS_AVX512, reason="the other tests here already run on such a CPU")
def test_kernels_for_a_cpu_without_avx512_or_bfloat16():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    chosen = Path(__file__).parent, "-k", "not float32"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *chosen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
