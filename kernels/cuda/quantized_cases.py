"""The cases of the self-check for a quantization scheme."""

from dataclasses import replace

import torch
from torch import Tensor

from ..quantized import Quantized, Scheme
from ..specs import Activation, Experts, Weight
from . import tuning
from .cases import Trial
from .fp8 import BLOCK
from .quantized_products import by_group

_INNER_SIZE = 176


def quantized_products(trial: Trial, size: int, scheme: Scheme) -> list[Tensor]:
    """Run linear layers with quantized weights, at token counts that cover each code path.

    One token's product is split along its inputs, and very many tokens make the whole matrix be dequantized first.
    """
    kernels, results = trial.kernels, []
    # `pack` might send FP8 to the tensor cores, which have their own case.
    weight = Weight(by_group(_matrices(trial, scheme, 1, _INNER_SIZE, size)[0]), trial.normal(_INNER_SIZE), _INNER_SIZE)
    for tokens in (1, 70, tuning.MOST_FUSED_TOKENS + 1):
        results.append(trial.normal(tokens, _INNER_SIZE))
        kernels.add_linear(trial.normal(tokens, size), weight, results[-1])
    results.append(trial.unwritten(20, _INNER_SIZE))
    gated = Weight(by_group(_matrices(trial, scheme, 1, 2 * _INNER_SIZE, size)[0]), None, _INNER_SIZE, Activation())
    kernels.linear(trial.normal(20, size), gated, results[-1])
    return results


def fp8_products(trial: Trial, size: int, scheme: Scheme) -> list[Tensor]:
    """Multiply on FP8 tensor cores, with scales for single rows and for blocks of rows. Some sizes need padding."""
    kernels, size = trial.kernels, (size // BLOCK + 1) * BLOCK
    [by_row] = _matrices(trial, scheme, 1, 2 * BLOCK, size)
    by_block = replace(by_row, scales=by_row.scales[::BLOCK].repeat_interleave(BLOCK, 0))
    plain, added, gated = trial.unwritten(5, 2 * BLOCK), trial.normal(1, 2 * BLOCK), trial.unwritten(18, BLOCK)
    kernels.linear(_exact_in_fp8(trial, 5, size), kernels.pack(by_row, trial.normal(2 * BLOCK)), plain)
    kernels.add_linear(_exact_in_fp8(trial, 1, size), kernels.pack(by_block), added)
    kernels.linear(_exact_in_fp8(trial, 18, size), kernels.pack(by_block, None, Activation()), gated)
    return [plain, added, gated]


def _exact_in_fp8(trial: Trial, tokens: int, size: int) -> Tensor:
    """Draw activations that quantize to FP8 exactly, so that the tolerance need not grow. Each block has its scale."""
    codes = trial.floats(tokens, size // BLOCK, BLOCK, scale=100).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    codes[:, :, 0] = 448
    scales = 2 ** (trial.floats(tokens, size // BLOCK, 1).round().clamp(-2, 2) - 7)
    return (codes * scales).flatten(1).to(trial.kernels.dtype)


def quantized_experts(trial: Trial, size: int, scheme: Scheme, activation: Activation, tokens: int = 5) -> list[Tensor]:
    """Run a mixture-of-experts layer with quantized weights. Some chosen experts belong to other ranks."""
    kernels, count, outputs = trial.kernels, 3, _INNER_SIZE * (1 + activation.gated)
    up = kernels.pack_experts(_matrices(trial, scheme, count, outputs, size), trial.normal(count, outputs), activation)
    down = kernels.pack_experts(_matrices(trial, scheme, count, size, _INNER_SIZE))
    chosen = kernels.upload(trial.rng.random((tokens, count + 2)).argsort()[:, :2].copy())
    inputs, shares, out = trial.normal(tokens, size), trial.floats(tokens, 2).sigmoid(), trial.normal(tokens, size)
    kernels.add_experts(inputs, Experts(up, down, 1, count, scales_inputs=tokens % 2 == 0), chosen, shares, out)
    return [out]


def _matrices(trial: Trial, scheme: Scheme, count: int, outputs: int, inputs: int) -> list[Quantized]:
    generator = torch.Generator(trial.kernels.device).manual_seed(outputs)
    return [Quantized.random(scheme, (outputs, inputs), inputs**-0.5, generator) for _ in range(count)]
