"""Products with quantized weights, against float64 on the weights that they stand for."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from rayform.kernels.cpu import integers
from rayform.kernels.cpu.backend import CpuKernels
from rayform.kernels.cpu.jit import HAS_AVX2
from rayform.kernels.quantized import Quantized
from rayform.kernels.specs import Activation, Experts

from .support import REFERENCE, assert_close, noise

pytestmark = pytest.mark.slow

UNPACKED = [("fp8", 200), ("fp8", 128), ("int8", 32), ("int4", 16), ("int4", 128), ("mxfp4", 32)]


def random_matrix(kind, outputs, inputs, group):
    """Every code occurs, and the weights are below 0.2."""
    groups = -(-inputs // group)
    codes = torch.randint(256, (outputs, inputs // (2 if "4" in kind else 1)), dtype=torch.uint8)
    scales, zeros = 0.1 + torch.rand(outputs, groups) / 10, None
    if kind == "int8":
        codes, scales = codes.view(torch.int8), scales / 128
    elif kind == "fp8":
        codes, scales = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn), scales / 448
    elif kind == "mxfp4":
        scales = 2.0 ** -torch.randint(5, 9, scales.shape)
    else:
        scales, zeros = (scales / 16).half(), torch.randint(16, scales.shape, dtype=torch.uint8) if group > 16 else None
    return Quantized(kind, codes, scales, group, zeros)


def rounded(inputs, weight):
    """The inputs as the int8 product sees them."""
    cells = np.empty((len(inputs), len(weight.limits) * integers.GROUP_CELLS), np.int32)
    integers.quantize_rows(inputs.float().numpy(), weight.limits, cells)
    groups = cells.reshape(len(inputs), -1, integers.GROUP_CELLS)
    values = groups[..., 2:].view(np.int8) * groups[..., :1].view(np.float32).astype(np.float64)
    return torch.from_numpy(values).flatten(1)[:, : inputs.shape[1]]


def product(tuned, inputs, weight):
    out = torch.empty(len(inputs), weight.outputs)
    tuned.linear(inputs, weight, out)
    return out


@pytest.mark.parametrize(("kind", "group"), UNPACKED)
def test_unpacking_gives_each_weight(tuned, kind, group):
    matrix = random_matrix(kind, 150, 200, group)
    actual = product(tuned, torch.eye(200, dtype=tuned.dtype), tuned.pack(matrix))
    assert torch.equal(actual.T, matrix.dequantize().to(tuned.dtype).float())


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (7, 200, 100), (205, 1536, 130)])
def test_int8_is_exact_on_its_rounded_inputs(tuned, rows, inputs, outputs):
    x, matrix, bias = noise(tuned, rows, inputs), random_matrix("int8", outputs, inputs, inputs), noise(tuned, outputs)
    weight = tuned.pack(matrix, bias)
    actual = product(tuned, x, weight)
    assert_close(actual, (rounded(x, weight) @ matrix.dequantize().double().T + bias).float(), torch.float32)
    assert (rounded(x, weight) - x).norm() < 0.025 * x.float().norm()
    assert torch.equal(product(tuned, x[-1:], weight), actual[-1:])


@pytest.mark.parametrize("density", [0.03, 0.3, 1])
def test_int8_never_overflows(tuned, density):
    """Each row points the way of one output's weights, or against it, which gives the largest sums."""
    codes = torch.tensor([-128, 127], dtype=torch.int8)[torch.randint(2, (64, 128))] * (torch.rand(64, 128) < density)
    codes[0, :2], codes[1, :2] = 127, -128
    weight = tuned.pack(Quantized("int8", codes, torch.full((64, 1), 2.0**-14), 128))
    x = torch.cat([codes.float(), -codes.float()]).to(tuned.dtype)
    expected = rounded(x, weight) @ codes.double().T * 2**-14
    assert_close(product(tuned, x, weight), expected.float(), torch.float32)


def test_int8_keeps_small_values_beside_a_large_one_and_passes_nan_on(tuned):
    x, weight = noise(tuned, 3, 256), tuned.pack(random_matrix("int8", 64, 256, 256))
    x[0, 0], x[1, 70], x[2] = 1e4, torch.nan, 0
    assert (rounded(x, weight) - x)[0, 64:].abs().max() < 0.05
    out = product(tuned, x, weight)
    assert out[1].isnan().all()
    assert not out[2].any()


@pytest.mark.parametrize(("kind", "group", "error"), [("int8", 96, 0.05), ("mxfp4", 32, 0.01)])
def test_experts(tuned, kind, group, error):
    up, down = ([random_matrix(kind, *shape, group) for _ in range(4)] for shape in [(128, 96), (96, 64)])
    x, biases, (shares, chosen) = noise(tuned, 40, 96), noise(tuned, 4, 128), torch.rand(40, 6).topk(2)
    actual, expected = torch.zeros(2, 40, 96)
    for kernels, out in (tuned, actual), (REFERENCE, expected):
        packed = kernels.pack_experts(up, biases.to(kernels.dtype), Activation()), kernels.pack_experts(down)
        kernels.add_experts(x.to(kernels.dtype), Experts(*packed, 1, 4), chosen, shares, out)
    assert (actual - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_weights_of_16_bits_stay_so_and_give_the_bits_of_float32(stored):
    kernels, matrix = (
        CpuKernels(torch.float32, threads=2),
        (torch.randn(150, 72) * torch.logspace(-7, 0, 72)).to(stored),
    )
    narrow, wide = kernels.pack(matrix.to(kernels.weight_dtype(matrix))), kernels.pack(matrix.float())
    assert 2 * narrow.cells.nbytes == wide.cells.nbytes
    for x in (noise(kernels, rows, 72) for rows in (1, 5, 20)):
        assert torch.equal(product(kernels, x, narrow), product(kernels, x, wide))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_a_tied_embedding_is_held_once(tuned, stored):
    matrix, x, taken = torch.randn(150, 72).to(stored), noise(tuned, 9, 72), torch.empty(3, 72)
    table, head = tuned.pack_tied(matrix)
    tuned.take_rows(table, torch.tensor([149, 0, 70]), taken, 2)
    assert torch.equal(taken, matrix[[149, 0, 70]].to(tuned.dtype).float() * 2)
    assert torch.equal(product(tuned, x, head), product(tuned, x, tuned.pack(matrix.to(tuned.dtype))))
    assert table is head
    assert head.cells.nbytes == 192 * 72 * min(stored.itemsize, tuned.dtype.itemsize)


@pytest.mark.skipif(not HAS_AVX2, reason="the other tests here already run on such a CPU")
def test_int8_on_a_cpu_without_instructions_for_it():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse4.1"}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    chosen = "-k", "float32 and (exact or overflows)"
    result = subprocess.run([*command, *chosen], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("name", "features", "types", "instruction", "register"),
    [
        ("znver4", "+avx512f,+avx512bw,+avx512vl,+avx512vnni", "uint8 uint8", "vpdpbusd", "zmm"),
        ("alderlake", "+avxvnni", "uint8 uint8", "vpdpbusd", "ymm"),
        ("znver3", "+f16c", "float32 uint16", "vfmadd231ps", "ymm"),
    ],
)
def test_an_inner_loop_has_its_instruction_and_spills_no_register(name, features, types, instruction, register):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": f"+avx2,+fma,{features}"}
    command = [sys.executable, "-m", "tests.kernels.cpu.assembly", *types.split()]
    assembly = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    loops = [block for block in re.split(r"\n\.LBB|\n\tj", assembly) if f"{instruction}\t%{register}" in block]
    assert loops
    assert not re.search(rf"{register}\d+, -?\d*\(%rsp\)", max(loops, key=lambda loop: loop.count(instruction)))
