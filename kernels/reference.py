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
"""It bounds the memory for the scores of a long prompt."""


_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
    "sigmoid": torch.sigmoid,
}


@dataclass(slots=True)
class Plan:
    """A batch on the device, with whatever its backend works out once for all layers."""

    batch: Batch
    positions: Tensor
    slots: Tensor


@dataclass(slots=True)
class StatePlan:
    batch: StateBatch


class Kernels:
    """Operations write into `out`, so that a step can run in buffers that were allocated once.

    Activations are contiguous, unless an operation says that it takes columns: a slice of a wider buffer's rows.
    A cache has gaps between its blocks, and what has not been written to it may be anything, NaN too.
    """

    recordable = False
    """Whether a step can be recorded as a CUDA graph."""
    asynchronous = False
    """Whether the host is free while the device works."""
    free_tokens = 0
    """A step with fewer tokens takes nearly as long as one with this many, since it waits for the weights."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        """Of what is multiplied with weights and the KV cache, and of those too unless a backend keeps them smaller."""
        self.sum_dtype = dtype
        """Of the results of products: the residual stream, and queries, keys and values before they are cached."""

    def stage(self, array: NDArray[Any]) -> Tensor:
        """For a GPU, a pinned copy, which torch does not reuse before the device has read it."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array on the device, without waiting for the work that is queued there."""
        return self.stage(array).to(self.device, non_blocking=True)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that lasts as long as the engine."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    # Rows

    def take_rows(self, source: Tensor, rows: Tensor, out: Tensor, scale: float = 1) -> None:
        out.copy_(source[rows].float() * scale)

    def convert(self, inputs: Tensor, out: Tensor) -> None:
        out.copy_(inputs)

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        """It takes columns, and may work in place."""
        out.copy_(_normed(inputs, norm))

    def add_rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor, scale: float = 1) -> None:
        """The scale multiplies the sum."""
        out.copy_((out + _normed(inputs, norm)) * scale)

    def layer_norm(self, inputs: Tensor, norm: LayerNorm, out: Tensor) -> None:
        """It may work in place."""
        out.copy_(functional.layer_norm(inputs.float(), norm.scale.shape, norm.scale, norm.bias, norm.epsilon))

    def gate(self, values: Tensor, gates: Tensor, function: Function, out: Tensor) -> None:
        """values * function(gates). It takes columns, may work in place, and one gate may serve a whole row."""
        out.copy_(values * _FUNCTIONS[function](gates.float()))

    # Products

    def weight_dtype(self, matrix: Tensor) -> torch.dtype:
        """Return the type in which `pack` takes a checkpoint's dense matrix: `dtype`, or its own if that is smaller."""
        return self.dtype

    def pack(
        self, matrix: Tensor | Quantized, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Weight:
        """Prepare an [outputs, inputs] matrix, which is contiguous. Its bias is in `dtype`."""
        return Weight(matrix, bias, len(matrix) // (2 if activation and activation.gated else 1), activation)

    def pack_tied(self, matrix: Tensor) -> tuple[Any, Weight]:
        """An embedding that is also the head: a table for `take_rows`, and a weight. They share memory if they can.

        The matrix is as the checkpoint has it, in any floating type, and must not be kept.
        """
        table = matrix.to(self.device, self.dtype, copy=True)
        return table, self.pack(table)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        """With the weight's activation, if it has one."""
        out.copy_(activated(_product(inputs, weight), weight.activation))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out += _product(inputs, weight)

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        """Logits, in float32. A backend need not compute those that are masked."""
        self.linear(inputs, weight, out)
        if softcap:
            out.div_(softcap).tanh_().mul_(softcap)
        if masks is not None:
            self.apply_masks(out, masks)

    def pack_heads(self, matrices: Tensor) -> Any:
        """Prepare [heads, outputs, inputs] matrices."""
        return matrices

    def head_linear(self, inputs: Tensor, packed: Any, out: Tensor) -> None:
        """Each head of [tokens, heads * inputs] times its own matrix."""
        out.copy_(torch.einsum("thi,hoi->tho", inputs.unflatten(1, (len(packed), -1)), packed).flatten(1))

    # Experts

    def pack_router(self, matrix: Tensor, bias: Tensor | None = None) -> Any:
        """The matrix may be in float32 whatever `dtype` is, since rounding it would choose other experts."""
        return Weight(matrix, bias, len(matrix))

    def route(self, inputs: Tensor, router: Any, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, as [tokens, per_token] in int64 and float32, in any order."""
        bias = None if router.bias is None else router.bias.float()
        return choose_experts(functional.linear(inputs.float(), router.matrix.float(), bias), routing)

    def pack_experts(
        self, matrices: Tensor | Sequence[Quantized], biases: Tensor | None = None, activation: Activation | None = None
    ) -> Any:
        """Prepare [experts, outputs, inputs] matrices of one scheme, as the `up` or the `down` of `Experts`."""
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
        """The shape of one layer's keys and values for BLOCK_SIZE tokens. A cache is [blocks, *block_shape]."""
        return 1 if layer.latent else 2, BLOCK_SIZE, layer.kv_heads, layer.head_size

    def copy_blocks(self, memory: Tensor, copies: list[tuple[int, int, int]]) -> None:
        """In order, each (source, target, length) within the bytes of `memory`. All are multiples of 16."""
        for source, target, length in copies:
            memory[target : target + length] = memory[source : source + length]

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary, cache: Tensor | None, plan: Plan) -> None:
        """A row has queries, keys and values, and maybe more. The queries change in place, and the rest is cached.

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
        """Each head is a part that rotates, then the latent. Of the norms there is only the key's, for its latent."""
        heads = queries.unflatten(1, (layer.heads, layer.head_size))
        heads.copy_(_rotated(heads.float(), rotary.angles))
        joined = torch.cat([keys[:, : -layer.latent].float(), _normed(keys[:, -layer.latent :], rotary.key_norm)], 1)
        rotated = _rotated(joined[:, None], rotary.angles)
        cache[plan.slots // BLOCK_SIZE, 0, plan.slots % BLOCK_SIZE] = rotated.to(cache.dtype)

    def attend(
        self, qkv: Tensor, layer: Attention, cache: Tensor, plan: Plan, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        """Each token's attention over its own sequence in the cache, into [tokens, heads * value_size].

        A row starts with its queries. A sink is one more score for each head, which has no value.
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
        """The float32 words of one sequence's state, in a layout of the backend's own. States are [slots, size]."""
        return recurrence.state_size(layer)

    def recur(self, projected: Tensor, layer: Recurrence, states: Tensor, plan: StatePlan, out: Tensor) -> None:
        """Run each sequence's rows through the layer, from its source state, and keep the states that have targets."""
        recurrence.recur(projected, layer, states, plan.batch, out)

    # Sampling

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

    def draw(self, logits: Tensor, rows: NDArray[np.void]) -> Tensor:
        """As `sample`, but the tokens stay on the device, in int32."""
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
