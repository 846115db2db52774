"""Every operation of a step in plain torch. Tuned backends override these methods and are tested against them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from . import recurrence
from .batch import BLOCK_SIZE, NO_BLOCK, NO_TOKEN, NOT_A_NUMBER, Batch, Integers, Masks, StateBatch
from .noise import waiting_times
from .quantized import Quantized
from .specs import Activation, Attention, Experts, Function, LayerNorm, Norm, Recurrence, Rotary, Routing, Weight

_QUERIES_AT_ONCE = 128
"""The number of queries attended at a time, which bounds the memory for a long prompt's attention scores."""


_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
    "sigmoid": torch.sigmoid,
}


@dataclass(slots=True)
class Plan:
    """A batch uploaded to the device, with any metadata that its backend computes once for all layers."""

    batch: Batch
    positions: Tensor
    slots: Tensor


@dataclass(slots=True)
class StatePlan:
    batch: StateBatch


class Kernels:
    """The kernel interface and its reference implementation. Operations write into preallocated `out` buffers.

    Activations are contiguous, unless an operation says that it accepts column slices of a wider buffer. A cache has
    gaps between its blocks, and its unwritten parts may hold anything, even NaN.
    """

    recordable = False
    """Whether a step can be recorded as a CUDA graph."""
    asynchronous = False
    """Whether the host is free while the device works."""
    free_tokens = 0
    """The batch size in tokens up to which a step is bound by reading the weights, so more tokens cost almost
    nothing.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        """The type of matrix product inputs, and of weights and the KV cache unless a backend stores those smaller."""
        self.sum_dtype = dtype
        """The type of matrix product results: the residual stream, and queries, keys and values before caching."""

    def stage(self, array: NDArray[Any]) -> Tensor:
        """Wrap an array as a host tensor. For a GPU it is a pinned copy, which torch keeps until it has been read."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy an array to the device, without waiting for the work that is queued there."""
        return self.stage(array).to(self.device, non_blocking=True)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a zeroed tensor on the device that lives as long as the engine."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    # Rows

    def take_rows(self, source: Tensor, rows: Tensor, out: Tensor, scale: float = 1) -> None:
        out.copy_(source[rows].float() * scale)

    def convert(self, inputs: Tensor, out: Tensor) -> None:
        out.copy_(inputs)

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        """Write the RMS norm of `inputs` to `out`. It accepts column slices, and may work in place."""
        out.copy_(_normed(inputs, norm))

    def add_rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor, scale: float = 1) -> None:
        """Compute `out = (out + rms_norm(inputs)) * scale`."""
        out.copy_((out + _normed(inputs, norm)) * scale)

    def layer_norm(self, inputs: Tensor, norm: LayerNorm, out: Tensor) -> None:
        """Write the layer norm of `inputs` to `out`, which may be the same tensor."""
        out.copy_(functional.layer_norm(inputs.float(), norm.scale.shape, norm.scale, norm.bias, norm.epsilon))

    def gate(self, values: Tensor, gates: Tensor, function: Function, out: Tensor) -> None:
        """Compute `out = values * function(gates)`, where `gates` may have one column.

        It accepts column slices, and may work in place.
        """
        out.copy_(values * _FUNCTIONS[function](gates.float()))

    # Products

    def weight_dtype(self, matrix: Tensor) -> torch.dtype:
        """Return the type in which `pack` takes a checkpoint's dense matrix: `dtype`, or its own if that is smaller."""
        return self.dtype

    def pack(
        self, matrix: Tensor | Quantized, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Weight:
        """Convert a contiguous [outputs, inputs] matrix and its bias, in `dtype`, to the backend's weight layout."""
        return Weight(matrix, bias, len(matrix) // (2 if activation and activation.gated else 1), activation)

    def pack_tied(self, matrix: Tensor) -> tuple[Any, Weight]:
        """Pack tied embeddings as a table for `take_rows` and a weight for the LM head, sharing memory if possible.

        The matrix is as the checkpoint has it, in any floating type, and must not be kept.
        """
        table = matrix.to(self.device, self.dtype, copy=True)
        return table, self.pack(table)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        """Apply a linear layer to `inputs`, followed by the weight's activation if it has one."""
        out.copy_(activated(_product(inputs, weight), weight.activation))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out += _product(inputs, weight)

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        """Compute float32 logits, with -inf for tokens that `masks` forbids. A backend may skip computing those."""
        self.linear(inputs, weight, out)
        if softcap:
            out.div_(softcap).tanh_().mul_(softcap)
        if masks is not None:
            self.apply_masks(out, masks)

    def pack_heads(self, matrices: Tensor) -> Any:
        """Pack [heads, outputs, inputs] matrices for `head_linear`."""
        return matrices

    def head_linear(self, inputs: Tensor, packed: Any, out: Tensor) -> None:
        """Multiply each head of `inputs`, which is [tokens, heads * inputs], by that head's own matrix."""
        out.copy_(torch.einsum("thi,hoi->tho", inputs.unflatten(1, (len(packed), -1)), packed).flatten(1))

    # Experts

    def pack_router(self, matrix: Tensor, bias: Tensor | None = None) -> Any:
        """Pack an MoE router for `route`. The matrix may be float32, since rounding it would choose other experts."""
        return Weight(matrix, bias, len(matrix))

    def route(self, inputs: Tensor, router: Any, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return each token's chosen experts (int64) and their weights (float32), as [tokens, per_token], unordered."""
        bias = None if router.bias is None else router.bias.float()
        return choose_experts(functional.linear(inputs.float(), router.matrix.float(), bias), routing)

    def pack_experts(
        self, matrices: Tensor | Sequence[Quantized], biases: Tensor | None = None, activation: Activation | None = None
    ) -> Any:
        """Pack [experts, outputs, inputs] matrices of one quantization scheme, as the `up` or `down` of `Experts`."""
        return [
            self.pack(each, None if biases is None else biases[index], activation)
            for index, each in enumerate(matrices)
        ]

    def add_experts(self, inputs: Tensor, experts: Experts, chosen: Tensor, shares: Tensor, out: Tensor) -> None:
        for index, (up, down) in enumerate(zip(experts.up, experts.down, strict=True), start=experts.first):
            tokens, ranks = torch.where(chosen == index)
            if len(tokens):
                before, after = (shares[tokens, ranks, None], 1)[:: 1 if experts.scales_inputs else -1]
                inner, result = inputs.new_empty(len(tokens), up.outputs), out.new_empty(len(tokens), down.outputs)
                self.linear((inputs[tokens] * before).to(inputs.dtype), up, inner)
                self.linear(inner, down, result)
                out.index_add_(0, tokens, (result * after).to(out.dtype))

    # Attention

    def plan(self, batch: Batch) -> Plan:
        return Plan(batch, self.upload(batch.positions), self.upload(batch.slots()))

    def cache_dtype(self, layer: Attention) -> torch.dtype:
        """Return the type of a layer's cached keys and values."""
        return self.dtype

    def block_shape(self, layer: Attention) -> tuple[int, ...]:
        """Return the shape of one layer's keys and values for BLOCK_SIZE tokens. A cache is [blocks, *block_shape]."""
        return 1 if layer.latent else 2, BLOCK_SIZE, layer.kv_heads, layer.head_size

    def copy_blocks(self, memory: Tensor, copies: list[tuple[int, int, int]]) -> None:
        """Copy byte ranges within `memory`, in order. Each is (source, target, length), all multiples of 16."""
        for source, target, length in copies:
            memory[target : target + length] = memory[source : source + length]

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary, cache: Tensor | None, plan: Plan) -> None:
        """Apply the norms and rotary embedding, to the queries in place, and write the keys and values to the cache.

        A row of `qkv` has queries, keys and values, and maybe further columns.

        A layer that reads another's cache passes none, and its rows have only queries.
        """
        size, heads, kv_heads = layer.head_size, layer.heads, layer.kv_heads
        queries = qkv[:, : heads * size].unflatten(1, (heads, size))
        scales = 1 if rotary.query_scales is None else rotary.query_scales[:, None, None]
        queries.copy_(_rotated(_normed(queries, rotary.query_norm), rotary.angles) * scales)
        if cache is not None:
            keys, values = qkv[:, heads * size : (heads + 2 * kv_heads) * size].unflatten(1, (2, -1, size)).unbind(1)
            blocks, offsets = plan.slots // BLOCK_SIZE, plan.slots % BLOCK_SIZE
            cache[blocks, 0, offsets] = _rotated(_normed(keys, rotary.key_norm), rotary.angles).to(cache.dtype)
            cache[blocks, 1, offsets] = _normed(values, rotary.value_norm).to(cache.dtype)

    def store_latent(
        self, queries: Tensor, keys: Tensor, layer: Attention, rotary: Rotary, cache: Tensor, plan: Plan
    ) -> None:
        """Rotate the queries in place and cache the keys, for multi-head latent attention.

        Each head is its rotary part followed by the latent. Only the key's latent is normalized.
        """
        heads = queries.unflatten(1, (layer.heads, layer.head_size))
        heads.copy_(_rotated(heads.float(), rotary.angles))
        joined = torch.cat([keys[:, : -layer.latent].float(), _normed(keys[:, -layer.latent :], rotary.key_norm)], 1)
        rotated = _rotated(joined[:, None], rotary.angles)
        cache[plan.slots // BLOCK_SIZE, 0, plan.slots % BLOCK_SIZE] = rotated.to(cache.dtype)

    def attend(
        self, qkv: Tensor, layer: Attention, cache: Tensor, plan: Plan, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        """Compute each token's attention over its own sequence in the cache, into [tokens, heads * value_size].

        Each row of `qkv` starts with its queries. `sinks` adds one score per head to the softmax, with no value.
        """
        self._attend(qkv, layer, cache, plan, out, sinks, None)

    def attend_within(
        self, qkv: Tensor, layer: Attention, angles: Tensor | None, biases: Tensor | None, plan: Plan, out: Tensor
    ) -> None:
        """Run an encoder's attention, which keeps no cache. The plan is of a `Batch.of_texts` with the layer's window.

        Every head has its own keys. `biases` are [heads, distances], and are added to the scores. Their middle column
        is for the query's own key, and on both sides they reach BLOCK_SIZE further than any token sees.
        """
        cache = qkv.new_empty(int(plan.batch.block_tables.max()) + 1, *self.block_shape(layer), dtype=self.dtype)
        self.store(qkv, layer, Rotary(angles=angles), cache, plan)
        self._attend(qkv, layer, cache, plan, out, None, biases)

    def _attend(
        self,
        qkv: Tensor,
        layer: Attention,
        cache: Tensor,
        plan: Plan,
        out: Tensor,
        sinks: Tensor | None,
        biases: Tensor | None,
    ) -> None:
        batch = plan.batch
        queries = qkv[:, : layer.heads * layer.head_size].unflatten(1, (layer.kv_heads, -1, layer.head_size))
        positions = batch.positions
        lasts = batch.last_visible if layer.bidirectional and batch.last_visible is not None else positions
        reach = positions % layer.chunk if layer.chunk else np.minimum(positions, (layer.window or 2**62) - 1)
        earliest, latest = self.upload(positions - reach), self.upload(lasts)
        for table, (start, end) in zip(batch.block_tables, itertools.pairwise(batch.starts), strict=True):
            span = np.arange(positions[start] - reach[start], lasts[start:end].max() + 1)
            span = span[table[span // BLOCK_SIZE] != NO_BLOCK]
            places = self.upload(span)
            cached = cache[self.upload(table[span // BLOCK_SIZE]), :, places % BLOCK_SIZE].float()
            keys, values = cached[:, 0], cached[:, -1, :, -layer.value_size :]
            for first in range(start, end, _QUERIES_AT_ONCE):
                tokens = slice(first, min(first + _QUERIES_AT_ONCE, end))
                scores = torch.einsum("qhgd,khd->hgqk", queries[tokens].float(), keys) * layer.scale
                if biases is not None:
                    columns = places - plan.positions[tokens, None] + biases.shape[1] // 2
                    scores += biases[:, columns.clamp(0, biases.shape[1] - 1)].view_as(scores)
                if layer.softcap:
                    scores = layer.softcap * torch.tanh(scores / layer.softcap)
                scores.masked_fill_((places < earliest[tokens, None]) | (places > latest[tokens, None]), -torch.inf)
                weights = scores.softmax(-1)
                if sinks is not None:
                    weights *= (scores.logsumexp(-1, keepdim=True) - sinks.view(layer.kv_heads, -1, 1, 1)).sigmoid()
                out[tokens] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)

    # Recurrent layers

    def plan_states(self, batch: StateBatch) -> StatePlan:
        return StatePlan(batch)

    def state_size(self, layer: Recurrence) -> int:
        """Return the size of one sequence's recurrent state in float32 words. Each backend has its own layout."""
        return recurrence.state_size(layer)

    def recur(self, projected: Tensor, layer: Recurrence, states: Tensor, plan: StatePlan, out: Tensor) -> None:
        """Run a recurrent layer over each sequence's rows from its source state, and save states to the target
        slots.
        """
        recurrence.recur(projected, layer, states, plan.batch, out)

    # Sampling

    def apply_masks(self, logits: Tensor, masks: Masks | Tensor) -> None:
        words = self.mask_words(masks)
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=self.device) & 1
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def mask_words(self, masks: Masks | Tensor) -> Tensor:
        """Return token masks as an int32 tensor on the device, uploading them unless they are there already."""
        return masks if isinstance(masks, Tensor) else self.upload(masks.view(np.int32))

    def penalize(self, logits: Tensor, places: Integers, changes: NDArray[np.float32]) -> None:
        """Apply logit biases and penalties in place, at the distinct indices `places` of the flattened logits.

        Each row of `changes` holds a bias, a repetition penalty to divide by, and an amount to subtract.
        """
        flat, indices = logits.view(-1), self.upload(places)
        biases, divisors, deductions = self.upload(changes).T
        biased = flat[indices] + biases  # The bias comes first, so that the repetition penalty scales it too.
        flat[indices] = torch.where(biased > 0, biased / divisors, biased * divisors) - deductions

    def sample(self, logits: Tensor, rows: NDArray[np.void]) -> list[int]:
        """Sample a token from each row of float32 logits, by its SAMPLING_ROW. The logits may be overwritten."""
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

    def draw(self, logits: Tensor, rows: NDArray[np.void]) -> Tensor:
        """Sample tokens as `sample` does, but return them as an int32 tensor on the device."""
        return self.upload(np.array(self.sample(logits, rows), np.int32))


def _product(inputs: Tensor, weight: Weight) -> Tensor:
    matrix = weight.matrix
    dense = matrix.dequantize().to(inputs.dtype) if isinstance(matrix, Quantized) else matrix
    return functional.linear(inputs, dense, weight.bias)


def activated(sums: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return sums
    if not activation.gated:
        return _FUNCTIONS[activation.function](sums)
    gates, values = sums.chunk(2, dim=-1)
    if activation.function == "swiglu_oai":
        gates, values = gates.clamp(max=activation.limit), values.clamp(-activation.limit, activation.limit)
        return gates * torch.sigmoid(activation.alpha * gates) * (values + 1)
    return _FUNCTIONS[activation.function](gates) * values


def choose_experts(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    shares = scores.softmax(-1) if routing.function == "softmax" else scores.sigmoid()
    ranked = scores if routing.bias is None and routing.groups == 1 else shares  # Large scores tie in a sigmoid.
    if routing.bias is not None:
        ranked = ranked + routing.bias
    if routing.groups > 1:
        grouped = ranked.unflatten(1, (routing.groups, -1))
        dropped = grouped.topk(2).values.sum(-1).argsort(descending=True)[:, routing.kept_groups :]
        ranked = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = ranked.topk(routing.per_token).indices
    shares = shares.gather(1, chosen)
    if routing.normalized:
        shares /= shares.sum(-1, keepdim=True) + 1e-20
    return chosen, shares * routing.scales[chosen]


def _normed(inputs: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return inputs.float()
    parts = inputs.float().unflatten(-1, (norm.groups, -1))
    return functional.rms_norm(parts, parts.shape[-1:], eps=norm.epsilon).flatten(-2) * norm.scale


def _rotated(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    cosines, sines = angles[:, :, None].unbind(1)
    count = angles.shape[2]
    first, second, rest = heads[..., :count], heads[..., count : 2 * count], heads[..., 2 * count :]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1)
