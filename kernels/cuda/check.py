"""Every operation of a backend against the float32 reference, on random inputs of one model's shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..batch import BLOCK_SIZE, SAMPLING_ROW, Batch, mask_words
from ..reference import Attention, Kernels, Norm, Rotary

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""For the error of the worst row, relative to that row."""

# (tokens in the cache, new tokens): prompts, a decode that is split into parts, forced tokens, and a shared prefix.
_CHUNKS = [(0, 37), (70, 131), (600, 1), (0, 1), (61, 6), *((130 + 9 * index, 1 + index % 2) for index in range(9))]
_SHARERS, _SHARED_BLOCKS = 9, 2
# (top_k, temperature, top_p, min_p)
_DRAWS = [(0, 0, 1, 0), (0, 1, 1, 0), (20, 0.7, 0.9, 0), (0, 1.3, 0.5, 0), (200, 2, 1, 0.05)]


@dataclass(frozen=True)
class Shapes:
    attention: Attention
    hidden_size: int
    vocab_size: int
    experts: int = 0
    experts_per_token: int = 0
    inner_size: int = 192


@dataclass
class Trial:
    """One backend's turn at a case. Every trial draws the same inputs, rounded to the dtype under test."""

    kernels: Kernels
    shapes: Shapes
    rounding: torch.dtype

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._generator = torch.Generator(self.kernels.device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.kernels.device) * scale
        return values.to(self.rounding).to(self.kernels.dtype)

    def matrix(self, *shape: int) -> Tensor:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def unwritten(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=self.kernels.dtype, device=self.kernels.device)


Case = Callable[[Trial], list[Tensor]]


def error_of(case: Case, kernels: Kernels, shapes: Shapes) -> float:
    """Infinite if the two disagree on which values are finite."""
    backends = kernels, Kernels(kernels.device, torch.float32)
    worst = 0.0
    for actual, expected in zip(*(case(Trial(each, shapes, kernels.dtype)) for each in backends), strict=True):
        if not expected.is_floating_point():
            worst = max(worst, 0.0 if torch.equal(actual, expected) else math.inf)
        elif not torch.equal(actual.isfinite(), expected.isfinite()):
            return math.inf
        else:
            actual, expected = (values.float().nan_to_num(0, 0, 0) for values in (actual, expected))
            errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
            worst = max(worst, float(errors.max()))
    return worst


def cases(shapes: Shapes) -> list[Case]:
    return [rms_norm, products, attention, copy_blocks, masks, penalties, draws, *([experts] if shapes.experts else [])]


def rms_norm(trial: Trial) -> list[Tensor]:
    size = trial.shapes.hidden_size
    out = trial.unwritten(5, size)
    trial.kernels.rms_norm(trial.normal(5, size, scale=3), Norm(trial.normal(size), 1e-6), out)
    return [out]


def products(trial: Trial) -> list[Tensor]:
    kernels, size, inner = trial.kernels, trial.shapes.hidden_size, trial.shapes.inner_size
    inputs, matrix = trial.normal(5, size), trial.matrix(2 * inner, size)
    results = [trial.unwritten(3, size)]
    kernels.take_rows(inputs, kernels.upload(np.array([4, 0, 4])), results[0])
    for bias in (None, trial.normal(2 * inner)):
        plain, added, gated = trial.unwritten(5, 2 * inner), trial.normal(5, 2 * inner), trial.unwritten(5, inner)
        kernels.linear(inputs, kernels.pack(matrix, bias), plain)
        kernels.add_linear(inputs, kernels.pack(matrix, bias), added)
        kernels.gated_linear(inputs, kernels.pack(matrix, bias, gated=True), gated)
        results += [plain, added, gated]
    return results


def attention(trial: Trial, *, angles: int | None = None, normed: bool = True) -> list[Tensor]:
    """With the rotation and the write to the cache that come before it."""
    kernels, layer, batch = trial.kernels, trial.shapes.attention, mixed_batch(trial.rng)
    size, plan = layer.head_size, kernels.plan(batch)
    turns = trial.normal(int(batch.positions.max()) + 1, size // 2 if angles is None else angles, scale=3).float()
    rotary = Rotary(torch.stack([turns.cos(), turns.sin()], dim=1))
    if normed:
        rotary = replace(rotary, query_norm=Norm(trial.normal(size), 1e-6), key_norm=Norm(trial.normal(size), 1e-6))
    cache = trial.normal(batch.block_tables.size, *kernels.block_shape(layer))
    qkv = trial.normal(len(batch.tokens), (layer.heads + 2 * layer.kv_heads) * size)
    out = trial.unwritten(len(qkv), layer.heads * size)
    kernels.store(qkv, layer, None if angles == 0 else rotary, cache, plan)
    kernels.attend(qkv, layer, cache, plan, out)
    return [out, cache]


def mixed_batch(rng: np.random.Generator) -> Batch:
    width = max(cached + new for cached, new in _CHUNKS) // BLOCK_SIZE + 1
    tables = rng.permutation(len(_CHUNKS) * width).reshape(-1, width).astype(np.int32)
    tables[-_SHARERS:, :_SHARED_BLOCKS] = tables[-1, :_SHARED_BLOCKS]
    positions = np.concatenate([np.arange(cached, cached + new) for cached, new in _CHUNKS])
    starts = np.cumsum([0, *(new for _, new in _CHUNKS)])
    return Batch(np.zeros_like(positions), positions, starts, tables, starts[1:] - 1, [])


def copy_blocks(trial: Trial) -> list[Tensor]:
    layer = trial.shapes.attention
    caches = [trial.normal(4, *trial.kernels.block_shape(each)) for each in (layer, replace(layer, kv_heads=1))]
    trial.kernels.copy_blocks(caches, [(0, 2), (3, 0)])
    return caches


def experts(trial: Trial) -> list[Tensor]:
    kernels, shapes = trial.kernels, trial.shapes
    count, size, inner, per_token = shapes.experts, shapes.hidden_size, shapes.inner_size, shapes.experts_per_token
    packed = kernels.pack_experts(trial.matrix(count, 2 * inner, size), trial.matrix(count, size, inner))
    results = []
    for tokens in (3, 40 * count // per_token):  # For both heights of tile. Some choices belong to other ranks.
        chosen = trial.rng.random((tokens, count + per_token + 1)).argsort()[:, :per_token] - 1
        shares, out = trial.normal(tokens, per_token).float(), trial.normal(tokens, size, scale=0.1)
        kernels.add_experts(trial.normal(tokens, size), packed, kernels.upload(chosen), shares, out)
        results.append(out)
    return results


def masks(trial: Trial) -> list[Tensor]:
    kernels, size = trial.kernels, trial.shapes.vocab_size
    words = trial.rng.integers(2**32, size=(3, mask_words(size)), dtype=np.uint32)
    inputs, head = trial.normal(3, 32), kernels.pack(trial.matrix(size, 32))
    masked, unmasked, in_place = (trial.normal(3, size).float() for _ in range(3))
    kernels.masked_linear(inputs, head, words, masked)
    kernels.masked_linear(inputs, head, None, unmasked)
    kernels.apply_masks(in_place, words)
    return [masked, unmasked, in_place]


def penalties(trial: Trial) -> list[Tensor]:
    logits = trial.normal(2, trial.shapes.vocab_size).float()
    places = trial.rng.permutation(logits.numel())[: logits.shape[1]]
    trial.kernels.penalize(logits, places, trial.rng.uniform(0.5, 2, (len(places), 3)).astype(np.float32))
    return [logits]


def draws(trial: Trial) -> list[Tensor]:
    keys = trial.rng.integers(2**64, size=2 * len(_DRAWS), dtype=np.uint64)
    rows = np.array([(key, *draw) for key, draw in zip(keys, 2 * _DRAWS, strict=True)], SAMPLING_ROW)
    logits = trial.normal(len(rows), trial.shapes.vocab_size, scale=2).float()
    logits[len(_DRAWS) :, 7:] = -torch.inf
    logits[-1] = -torch.inf
    return [torch.tensor(trial.kernels.sample(logits, rows))]
