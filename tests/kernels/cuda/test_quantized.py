"""The Triton kernels for quantized matrices give what the reference gives."""

from functools import partial

import numpy as np
import pytest
import torch

from .support import DEVICE, DTYPES

# isort: split
from rayform.kernels.cuda import check, tuning
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.quantized_cases import quantized_experts, quantized_products
from rayform.kernels.cuda.quantized_products import by_group, dense
from rayform.kernels.quantized import Quantized, Scheme
from rayform.kernels.specs import Activation

from .specs import routing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on infinities.
]

AWQ, MXFP4 = Scheme("int4", 128, has_zeros=True), Scheme("mxfp4", 32)
SCHEMES = [Scheme("int8"), Scheme("fp8"), Scheme("fp8", 128), Scheme("int4", 48), AWQ, MXFP4]


def assert_matches(case, dtype=torch.float16, **arguments):
    assert check.error_of(partial(case, **arguments), CudaKernels(DEVICE, dtype)) <= check.TOLERANCES[dtype]


def random_matrix(scheme, outputs, inputs):
    return Quantized.random(scheme, (outputs, inputs), inputs**-0.5, torch.Generator(DEVICE).manual_seed(0))


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme("int8", 16), Scheme("int4", has_zeros=True)], ids=str)
def test_every_code_is_unpacked_exactly(scheme):
    matrix = random_matrix(scheme, 45, 202)
    assert torch.equal(dense(by_group(matrix), torch.float32), matrix.dequantize())


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_products(scheme):
    assert_matches(quantized_products, size=202, scheme=scheme)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_product_that_is_split_along_its_inputs(monkeypatch, dtype):
    monkeypatch.setattr(tuning, "product_parts", lambda *_: 3)  # In float16, one of them gets no inputs.
    assert_matches(quantized_products, dtype, size=140, scheme=AWQ)


@pytest.mark.parametrize(
    ("scheme", "activation", "tokens"),
    [
        (MXFP4, Activation("swiglu_oai", alpha=1.702, limit=1), 5),
        (AWQ, Activation(), 60),
        (Scheme("fp8", 128), Activation(), 101),
        (Scheme("int8"), Activation("relu2", gated=False), 2),
    ],
    ids=str,
)
def test_experts(scheme, activation, tokens):
    assert_matches(quantized_experts, size=144, scheme=scheme, activation=activation, tokens=tokens)


def test_a_quantized_head_is_capped_and_masked():
    def logits(trial):
        masks, out = trial.rng.integers(2**32, size=(3, 10), dtype=np.uint32), trial.floats(3, 300)
        head = trial.kernels.pack(random_matrix(Scheme("int8"), 300, 80))
        trial.kernels.masked_linear(trial.normal(3, 80), head, masks, out, 2.0)
        return [out]

    assert_matches(logits)


def test_the_self_check_covers_a_models_schemes():
    names = [name for name, _ in check.cases_for(80, 100, [routing(4, 2), Activation(), AWQ])]
    assert names[-2:] == ["quantized_products", "quantized_experts"]
