"""The cases of the self-check for a scheme of quantisation."""

import torch
from torch import Tensor

from ..quantized import Quantized, Scheme
from ..specs import Activation, Experts
from . import tuning
from .cases import Trial

_INNER_SIZE = 176


def quantized_products(trial: Trial, size: int, scheme: Scheme) -> list[Tensor]:
    """One token's product is split along its inputs, and that of very many has its matrix expanded."""
    kernels, results = trial.kernels, []
    weight = kernels.pack(_matrices(trial, scheme, 1, _INNER_SIZE, size)[0], trial.normal(_INNER_SIZE))
    for tokens in (1, 70, tuning.MOST_FUSED_TOKENS + 1):
        results.append(trial.normal(tokens, _INNER_SIZE))
        kernels.add_linear(trial.normal(tokens, size), weight, results[-1])
    results.append(trial.unwritten(20, _INNER_SIZE))
    gated = kernels.pack(_matrices(trial, scheme, 1, 2 * _INNER_SIZE, size)[0], None, Activation())
    kernels.linear(trial.normal(20, size), gated, results[-1])
    return results


def quantized_experts(trial: Trial, size: int, scheme: Scheme, activation: Activation, tokens: int = 5) -> list[Tensor]:
    """Some choices belong to other ranks."""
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
