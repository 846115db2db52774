"""The tuned CPU kernels against the torch reference."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from rayform.kernels.batch import BLOCK_SIZE, NO_TOKEN, NOT_A_NUMBER, SAMPLING_ROW, Batch, mask_words
from rayform.kernels.cpu.backend import CpuKernels
from rayform.kernels.cpu.jit import HAS_AVX512
from rayform.kernels.cpu.matrix_unit import MatrixUnitKernels
from rayform.kernels.reference import Attention, Kernels, Norm, Rotary


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def tuned(request):
    torch.manual_seed(0)
    return CpuKernels(request.param, threads=2)


REFERENCE = Kernels(torch.device("cpu"), torch.float32)


def noise(tuned, *shape):
    """Values that the tuned type holds exactly, so that both sides start from the same numbers."""
    return torch.randn(*shape).to(tuned.dtype)


def assert_close(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def random_masks(rows, size, seed=0):
    generator = np.random.default_rng(seed)
    density = generator.choice([0, 0.002, 0.5, 1], size=(rows, 1))
    return np.packbits(generator.random((rows, mask_words(size) * 32)) < density, axis=1, bitorder="little").view("u4")


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (5, 48, 100), (7, 576, 64), (301, 1536, 200)])
def test_linear_layers(tuned, rows, inputs, outputs):
    x, matrix, bias = noise(tuned, rows, inputs), noise(tuned, 2 * outputs, inputs) / 32, noise(tuned, 2 * outputs)
    for name, width, dtype in [
        ("linear", 2 * outputs, torch.float32),
        ("add_linear", 2 * outputs, torch.float32),
        ("gated_linear", outputs, tuned.dtype),
    ]:
        gated, expected = name == "gated_linear", torch.randn(rows, width)
        actual = expected.to(dtype, copy=True)
        getattr(tuned, name)(x, tuned.pack(matrix, bias, gated=gated), actual)
        getattr(REFERENCE, name)(x.float(), REFERENCE.pack(matrix.float(), bias.float(), gated=gated), expected)
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("size", [31, 96, 1001, 4096])
def test_masked_logits(tuned, size):
    x, matrix, masks = noise(tuned, 23, 32), noise(tuned, size, 32), random_masks(23, size)
    fused, separate, expected = torch.zeros(3, 23, size)
    REFERENCE.masked_linear(x.float(), REFERENCE.pack(matrix.float()), masks, expected)
    tuned.masked_linear(x, tuned.pack(matrix), masks, fused)
    tuned.masked_linear(x, tuned.pack(matrix), None, separate)
    tuned.apply_masks(separate, masks)
    assert_close(fused, expected, torch.float32)
    assert torch.equal(fused, separate)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 on this CPU")
def test_products_for_a_matrix_unit():
    tuned = MatrixUnitKernels(threads=2)
    x, matrix, bias = noise(tuned, 21, 64), noise(tuned, 100, 64) / 8, noise(tuned, 100)
    for name, width, extra in [
        ("linear", 100, []),
        ("add_linear", 100, []),
        ("gated_linear", 50, []),
        ("masked_linear", 100, [random_masks(21, 100)]),
    ]:
        gated, expected = name == "gated_linear", torch.randn(21, width)
        actual = expected.to(tuned.dtype if gated else torch.float32, copy=True)
        getattr(tuned, name)(x, tuned.pack(matrix, bias, gated=gated), *extra, actual)
        getattr(REFERENCE, name)(x.float(), REFERENCE.pack(matrix.float(), bias.float(), gated=gated), *extra, expected)
        assert_close(actual, expected, tuned.dtype)


def test_norm_and_gather(tuned):
    x, scale = torch.randn(9, 72), noise(tuned, 72)
    actual, expected = torch.empty(9, 72, dtype=tuned.dtype), torch.empty(9, 72)
    tuned.rms_norm(x, Norm(scale, 1e-5), actual)
    REFERENCE.rms_norm(x, Norm(scale, 1e-5), expected)
    assert_close(actual, expected, tuned.dtype)
    taken = torch.empty(3, 72)
    tuned.take_rows(actual, torch.tensor([8, 0, 8]), taken)
    assert torch.equal(taken, actual[[8, 0, 8]].float())


def test_experts(tuned):
    x, gate_up, down = noise(tuned, 11, 32), noise(tuned, 4, 48, 32) / 4, noise(tuned, 4, 32, 24) / 4
    shares, chosen = torch.rand(11, 6).topk(2)
    actual, expected = torch.ones(2, 11, 32)
    tuned.add_experts(x, tuned.pack_experts(gate_up, down), chosen, shares, actual)
    REFERENCE.add_experts(x.float(), REFERENCE.pack_experts(gate_up.float(), down.float()), chosen, shares, expected)
    assert_close(actual, expected, tuned.dtype)


def batch_of(chunks):
    """Each chunk is (block table, first position, end position)."""
    positions = np.concatenate([np.arange(first, end) for _, first, end in chunks])
    starts = np.cumsum([0, *(end - first for _, first, end in chunks)])
    tables = np.array([[*table, 0, 0, 0][:4] for table, _, _ in chunks], np.int32)
    return Batch(np.zeros_like(positions), positions, starts, tables, starts[1:] - 1, [])


def run_attention(kernels, layer, rotary, steps, inputs):
    cache = torch.zeros(9, *kernels.block_shape(layer), dtype=kernels.dtype)
    outputs = []
    for batch, qkv in zip(steps, inputs, strict=True):
        plan, qkv = kernels.plan(batch), qkv.clone()
        outputs.append(torch.empty(len(qkv), layer.heads * layer.head_size, dtype=kernels.dtype))
        kernels.copy_blocks([cache], [(5, 8)])
        kernels.store(qkv, layer, rotary, cache, plan)
        kernels.attend(qkv, layer, cache, plan, outputs[-1])
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("layer", "angles", "normed"),
    [
        (Attention(9, 3, 64, 0.125), 32, False),
        (Attention(2, 2, 8, 0.3), 0, False),
        (Attention(8, 1, 128, 0.09, window=70), 64, True),
        (Attention(4, 2, 80, 0.2, window=5, softcap=3.0), 20, False),
    ],
)
def test_paged_attention_with_shared_blocks_chunks_and_decodes(tuned, layer, angles, normed):
    steps = [
        batch_of([([3, 1, 5], 0, 2 * BLOCK_SIZE + 9), ([7], 0, 1)]),
        batch_of([([3, 1, 5], 137, 138), ([3, 1, 8], 133, 135), ([3, 1, 2, 6], 128, 200), ([7, 4], 1, 65)]),
        batch_of([([3, 1, 5], 138, 139), ([7, 4], 65, 66), ([3, 1, 2, 6], 200, 201)]),
    ]
    inputs = [torch.randn(len(step.tokens), (layer.heads + 2 * layer.kv_heads) * layer.head_size) for step in steps]
    turns = torch.rand(256, angles) * 6
    norms = [Norm(1 + noise(tuned, layer.head_size) / 8, 1e-6) if normed else None for _ in range(2)]
    rotary = Rotary(torch.stack([turns.cos(), turns.sin()], dim=1), *norms) if angles else None
    actual = run_attention(tuned, layer, rotary, steps, inputs)
    assert_close(actual, run_attention(REFERENCE, layer, rotary, steps, inputs), tuned.dtype)


def test_attention_has_the_same_bits_however_a_prompt_is_chunked(tuned):
    layer, qkv = Attention(6, 2, 64, 0.125), torch.randn(150, 640)
    whole = run_attention(tuned, layer, None, [batch_of([([1, 2, 3], 0, 150)])], [qkv])
    cuts = [(0, 1), (1, 70), (70, 71), (71, 150)]
    steps = [batch_of([([1, 2, 3], first, end)]) for first, end in cuts]
    assert torch.equal(run_attention(tuned, layer, None, steps, [qkv[first:end] for first, end in cuts]), whole)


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
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, "-k", "not float32"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
