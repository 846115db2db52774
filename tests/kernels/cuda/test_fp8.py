"""Dense layers on FP8 tensor cores. Without a GPU, strict.py stands in for cuBLAS."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from .support import DEVICE

# isort: split
from rayform.actors.engine.models.formats.registry import Quantization
from rayform.actors.engine.models.weights import RandomWeights
from rayform.kernels.cuda import cases, check, fp8
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.fallback import fall_back
from rayform.kernels.cuda.quantized_cases import fp8_products
from rayform.kernels.cuda.tuning import Gpu
from rayform.kernels.quantized import Quantized, Scheme

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on infinities.
]

ROWS, BLOCKS = Scheme("fp8"), Scheme("fp8", 128)


def random_matrix(scheme, outputs=256, inputs=256, rows_per_scale=1):
    matrix = Quantized.random(scheme, (outputs, inputs), inputs**-0.5, torch.Generator(DEVICE).manual_seed(0))
    return replace(matrix, scales=matrix.scales[torch.arange(outputs) // rows_per_scale])


def recipe_of(weight):
    return weight.recipe.name if isinstance(weight, fp8.Fp8Weight) else None


@pytest.mark.parametrize(
    ("capability", "matrix", "recipe"),
    [
        (90, (BLOCKS, 256, 256, 128), "BlockWise128x128"),
        (90, (BLOCKS, 256, 256, 64), "BlockWise1x128"),
        (90, (BLOCKS, 192, 256, 128), "BlockWise1x128"),
        (90, (BLOCKS, 256, 192), None),
        (90, (Scheme("fp8", 64),), None),
        (90, (ROWS, 200), None),
        (90, (Scheme("int8"),), None),
        (89, (ROWS,), "RowWise"),
        (89, (BLOCKS,), None),
        (120, (BLOCKS,), None),
        (80, (ROWS,), None),
    ],
)
def test_which_weights_go_to_the_tensor_cores(capability, matrix, recipe):
    matrix = random_matrix(*matrix)
    assert recipe_of(CudaKernels(DEVICE, torch.bfloat16, Gpu(capability)).pack(matrix)) == recipe
    assert recipe_of(CudaKernels(DEVICE, torch.float32, Gpu(capability)).pack(matrix)) is None


def test_dummy_weights_take_the_path_of_a_real_checkpoint():
    layout = Quantization.of({"quant_method": "fp8", "weight_block_size": [128, 128]}, None).format
    matrix = RandomWeights(0.02, DEVICE, layout).quantized("model.layers.0.mlp.up_proj.weight", (256, 256))
    assert recipe_of(CudaKernels(DEVICE, torch.bfloat16, Gpu(90)).pack(matrix)) == "BlockWise128x128"


@pytest.mark.parametrize("scheme", [ROWS, BLOCKS], ids=str)
def test_matches_the_reference(kernels, scheme):
    """The case's activations are exact in FP8, so only the rounding of the results remains."""
    assert check.error_of(partial(fp8_products, size=1100, scheme=scheme), kernels) <= 0.01


@pytest.mark.parametrize("scheme", [ROWS, BLOCKS], ids=str)
def test_each_token_is_rounded_by_itself(kernels, scheme):
    """e4m3 has three bits after the point, so rounding is off by 2.6% on average."""
    matrix, trial = random_matrix(scheme, rows_per_scale=128), cases.Trial(kernels, kernels.dtype)
    factors = torch.tensor([[1e-6], [1], [1e6], [0], [torch.nan]], dtype=kernels.dtype, device=DEVICE)
    inputs, out = trial.normal(5, 256) * factors, trial.unwritten(5, 256)
    kernels.linear(inputs, kernels.pack(matrix), out)
    expected = inputs[:3].float() @ matrix.dequantize().T
    assert ((out[:3] - expected).norm(dim=1) < 0.04 * expected.norm(dim=1)).all()
    assert not out[3].any() and out[4].isnan().all()


def test_weights_are_unpacked_if_the_library_refuses_them(kernels, monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError("requires cublasLt >= 12.9")

    monkeypatch.setattr(fp8, "scaled_mm", refuse)
    own = [case for case in check.cases_for(16, 16, [ROWS]) if case[0] == "fp8_products"]
    monkeypatch.setattr(check, "cases_for", lambda *_: own)
    if kernels.gpu.capability >= 89:
        assert "cublasLt" in check.find_faults(kernels, 16, 16, [])["fp8_products"]
    fall_back(kernels, "fp8_products")
    assert not check.find_faults(kernels, 16, 16, []) and kernels.recordable
