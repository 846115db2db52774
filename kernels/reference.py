"""Every operation of a step in plain torch. Tuned backends override these methods and are tested against them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .batch import BLOCK_SIZE, NO_TOKEN, NOT_A_NUMBER, Batch, Integers, Masks
from .noise import waiting_times

_QUERIES_AT_ONCE = 128
"""It bounds the memory for the scores of a long prompt."""


@dataclass(slots=True)
class Weight:
    """A linear layer, in the layout that its backend likes."""

    matrix: Tensor
    bias: Tensor | None
    outputs: int


@dataclass(slots=True)
class Norm:
    """An RMS norm."""

    scale: Tensor
    epsilon: float


@dataclass(slots=True)
class Rotary:
    """What happens to queries and keys before they meet."""

    table: Tensor
    """[position, 2, angles] in float32: the cosines, then the sines. They turn a head's first 2 * angles values."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape and the rules of one attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    """A token sees itself and the window - 1 tokens before it."""
    softcap: float | None = None


@dataclass(slots=True)
class Plan:
    """A batch on the device, with whatever its backend works out once for all layers."""

    batch: Batch
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor


class Kernels:
    """Operations write into `out`, so that a step can run in buffers that were allocated once."""

    recordable = False
    """Whether a step can be recorded as a CUDA graph."""
    asynchronous = False
    """Whether the host is free while the device works."""
    free_tokens = 0
    """A step with fewer tokens takes nearly as long as one with this many, since it waits for the weights."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        """Of weights, of the KV cache and of what is multiplied with them."""
        self.sum_dtype = dtype
        """Of the results of products: the residual stream, and queries, keys and values before they are cached."""

    def stage(self, array: NDArray[Any]) -> Tensor:
        """For a GPU, a pinned copy, which torch does not reuse before the device has read it."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array on the device, without waiting for the work that is queued there."""
        return self.stage(array).to(self.device, non_blocking=True)

    def plan(self, batch: Batch) -> Plan:
        arrays = batch.tokens, batch.positions, batch.slots(), batch.logit_rows
        return Plan(batch, *map(self.upload, arrays))

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        """Prepare an [outputs, inputs] matrix. A gated one has the rows of the gate, then those that it gates."""
        return Weight(matrix, bias, len(matrix) // 2 if gated else len(matrix))

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that lasts as long as the engine."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def take_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(source[rows])

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(functional.rms_norm(inputs.float(), norm.scale.shape, norm.scale.float(), norm.epsilon))

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(functional.linear(inputs, weight.matrix, weight.bias))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out += functional.linear(inputs, weight.matrix, weight.bias)

    def gated_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        gate, values = functional.linear(inputs, weight.matrix, weight.bias).chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * values)

    def masked_linear(self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor) -> None:
        """Logits, in float32. A backend need not compute those that are masked."""
        self.linear(inputs, weight, out)
        if masks is not None:
            self.apply_masks(out, masks)

    def pack_experts(self, gate_up: Tensor, down: Tensor) -> Any:
        """Prepare [experts, outputs, inputs] matrices."""
        return [(self.pack(first, gated=True), self.pack(second)) for first, second in zip(gate_up, down, strict=True)]

    def add_experts(self, inputs: Tensor, packed: Any, chosen: Tensor, shares: Tensor, out: Tensor) -> None:
        """Add each token's [tokens, k] chosen experts, by their shares. An index outside `packed` adds nothing."""
        for index, (gate_up, down) in enumerate(packed):
            tokens, ranks = torch.where(chosen == index)
            if len(tokens):
                inner, result = inputs.new_empty(len(tokens), gate_up.outputs), out.new_empty(len(tokens), down.outputs)
                self.gated_linear(inputs[tokens], gate_up, inner)
                self.linear(inner, down, result)
                out.index_add_(0, tokens, (result * shares[tokens, ranks, None]).to(out.dtype))

    def block_shape(self, layer: Attention) -> tuple[int, ...]:
        """The shape of one layer's keys and values for BLOCK_SIZE tokens. A cache is [blocks, *block_shape]."""
        return 2, BLOCK_SIZE, layer.kv_heads, layer.head_size

    def copy_blocks(self, caches: list[Tensor], copies: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(copies, device=self.device).T
        for cache in caches:
            cache[targets] = cache[sources]

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary | None, cache: Tensor, plan: Plan) -> None:
        """Cache the keys and values of [tokens, (heads + 2 * kv_heads) * head_size]. Queries rotate in place."""
        queries, keys, values = _split_heads(qkv, layer)
        if rotary is not None:
            cosines, sines = rotary.table[plan.positions, :, None].unbind(1)
            angles = cosines.shape[-1]
            for heads, norm in ((queries, rotary.query_norm), (keys, rotary.key_norm)):
                if norm is not None:
                    Kernels.rms_norm(self, heads, norm, heads)
                first, second = heads[..., :angles], heads[..., angles : 2 * angles]
                turned = first * cosines - second * sines, second * cosines + first * sines
                heads[..., : 2 * angles] = torch.cat(turned, dim=-1)
        blocks, offsets = plan.slots // BLOCK_SIZE, plan.slots % BLOCK_SIZE
        cache[blocks, 0, offsets] = keys.to(cache.dtype)
        cache[blocks, 1, offsets] = values.to(cache.dtype)

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, plan: Plan, out: Tensor) -> None:
        """Each token's attention over its own sequence in the cache, into [tokens, heads * head_size]."""
        batch = plan.batch
        queries = _split_heads(qkv, layer)[0].unflatten(1, (layer.kv_heads, -1))
        for table, (start, end) in zip(batch.block_tables, itertools.pairwise(batch.starts), strict=True):
            length = int(batch.positions[end - 1]) + 1
            blocks = torch.from_numpy(table[: -(-length // BLOCK_SIZE)]).to(self.device)
            keys, values = cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for first in range(start, end, _QUERIES_AT_ONCE):
                tokens = slice(first, min(first + _QUERIES_AT_ONCE, end))
                scores = torch.einsum("qhgd,khd->hgqk", queries[tokens].float(), keys) * layer.scale
                if layer.softcap:
                    scores = layer.softcap * torch.tanh(scores / layer.softcap)
                distance = plan.positions[tokens, None] - torch.arange(length, device=self.device)
                scores.masked_fill_((distance < 0) | (distance >= (layer.window or length)), -torch.inf)
                out[tokens] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1)

    def apply_masks(self, logits: Tensor, masks: Masks | Tensor) -> None:
        words = self.mask_words(masks)
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=self.device) & 1
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def mask_words(self, masks: Masks | Tensor) -> Tensor:
        """Masks as int32 on the device, where a GPU may already have them."""
        return masks if isinstance(masks, Tensor) else self.upload(masks.view(np.int32))

    def penalize(self, logits: Tensor, places: Integers, changes: NDArray[np.float32]) -> None:
        """Each distinct place in the flattened logits has a row of `changes`: a bias, a divisor and a deduction."""
        flat, indices = logits.view(-1), self.upload(places)
        biases, divisors, deductions = self.upload(changes).T
        biased = flat[indices] + biases  # The bias comes first, so that the repetition penalty scales it too.
        flat[indices] = torch.where(biased > 0, biased / divisors, biased * divisors) - deductions

    def sample(self, logits: Tensor, rows: NDArray[np.void]) -> list[int]:
        """Draw from each row of float32 logits as its SAMPLING_ROW says. The logits may be overwritten."""
        keys, top_k, temperature, top_p, min_p = (
            torch.from_numpy(column.copy()).to(self.device)[:, None]
            for column in (
                rows["noise_key"].view(np.int64),
                *(rows[name] for name in ("top_k", "temperature", "top_p", "min_p")),
            )
        )
        has_nan = logits.isnan().any(-1, keepdim=True)
        logits = logits.masked_fill(has_nan, -torch.inf)
        best, tokens = logits.max(-1, keepdim=True)
        if rows["temperature"].any():
            vocab_size = logits.shape[1]
            kth = logits.sort(descending=True).values.gather(1, (top_k.clamp(max=vocab_size) - 1) % vocab_size)
            weights = torch.exp((logits - best) / temperature)
            weights.masked_fill_((logits < kth) | (weights < min_p), 0)
            ranked = weights.sort(descending=True).values
            mass = ranked.double().cumsum(-1)
            crossing = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
            weights.masked_fill_((weights < ranked.gather(1, crossing)) & (top_p < 1), 0)
            drawn = (weights / waiting_times(keys[:, 0], vocab_size)).argmax(-1, keepdim=True)
            tokens = torch.where((temperature > 0) & best.isfinite(), drawn, tokens)
        return tokens.masked_fill(best == -torch.inf, NO_TOKEN).masked_fill(has_nan, NOT_A_NUMBER)[:, 0].tolist()

    def launch_sample(self, logits: Tensor, rows: NDArray[np.void]) -> Callable[[], list[int]]:
        """As `sample`, but returns a function that waits for the tokens, and for nothing that was launched later."""
        tokens = self.sample(logits, rows)
        return lambda: tokens


def _split_heads(qkv: Tensor, layer: Attention) -> tuple[Tensor, ...]:
    heads: tuple[Tensor, ...] = qkv.unflatten(1, (-1, layer.head_size)).split(
        (layer.heads, layer.kv_heads, layer.kv_heads), dim=1
    )
    return heads
