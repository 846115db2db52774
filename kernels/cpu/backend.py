"""The CPU backend: implements the `Kernels` interface with numba kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batch import BLOCK_SIZE, Batch, Masks
from ..quantized import Quantized
from ..reference import Kernels, Plan, StatePlan
from ..specs import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Function,
    LayerNorm,
    Norm,
    Recurrence,
    Rotary,
    Routing,
    ShortConvolution,
    Weight,
)
from . import attention, convolution, encoder_attention, grouped, integers, linear, rows, sampling, scan
from . import cache as cache_kernels
from .activations import curve_of
from .arrays import PAGE_BYTES, ScratchMemory, array_of, pages, rows_of
from .jit import HAS_FLOAT16, Array
from .packing import Packer, Panels
from .router import choose_experts
from .simd import LANES
from .states import PERIOD, layout_of
from .tile import COLUMNS, ROWS

SLAB_BYTES = 2**27
GUARD_ROWS = 256
"""Unused rows after a thread's scratch rows. They fill a page, so that no core prefetches lines that another writes."""
_NO_MASKS = np.empty((0, 0), np.uint32)
_NO_VECTOR, _NO_SHARES, _NO_ANGLES = (np.empty((0,) * axes, np.float32) for axes in (1, 2, 3))
_AttentionArguments = tuple[Array, Array, Array, attention.Rules, attention.Scratch]


@dataclass(slots=True)
class CpuPlan(Plan):
    arguments: dict[Attention, _AttentionArguments] = field(default_factory=dict)
    """The arguments of `attention.attend` for each kind of layer in this step, computed on first use."""


class CpuKernels(Kernels):
    """Kernels for float32 and bfloat16 on CPUs, which sum in float32. Use them only from the thread that made them."""

    free_tokens = 32

    def __init__(self, dtype: torch.dtype, threads: int, has_narrow_cache: bool = False) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.sum_dtype, self._has_narrow_cache = torch.float32, has_narrow_cache
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        self._free_space = pages(0)
        self._progress = np.zeros((self._threads, 16), np.int64)
        self._array_type = np.float32 if dtype == torch.float32 else np.uint16
        self._no_cache = np.empty((0, 0), np.uint16 if has_narrow_cache else self._array_type)
        self._packer = Packer(dtype, self._threads, self.zeros)
        self._inner, self._results, self._rounded = ScratchMemory(), ScratchMemory(), ScratchMemory()
        self._attention_scratch: dict[Attention, attention.Scratch] = {}
        self._scan_scratch: dict[bytes, scan.Scratch] = {}

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a zeroed tensor in huge pages, since a step reads more memory than the TLB otherwise covers."""
        size = math.prod(shape) * dtype.itemsize
        if self._free_space.size < size:
            self._free_space = pages(max(size, SLAB_BYTES))
        memory, self._free_space = self._free_space[:size], self._free_space[-(-size // PAGE_BYTES) * PAGE_BYTES :]
        return torch.from_numpy(memory).view(dtype).view(shape).zero_()

    def _for_each_thread(self, dtype: torch.dtype, *shape: int) -> Array:
        return array_of(torch.zeros(self._threads, *shape, dtype=dtype))  # torch aligns it to a cache line.

    # Rows

    def take_rows(self, source: Tensor | Panels, rows_: Tensor, out: Tensor, scale: float = 1) -> None:
        if isinstance(source, Panels):
            table, chosen = source.rows(array_of(rows_)), np.arange(len(rows_))
        else:
            table, chosen = rows_of(source), array_of(rows_)
        rows.take_rows(table, chosen, out.shape[1], float(scale), rows_of(out))

    def convert(self, inputs: Tensor, out: Tensor) -> None:
        source = rows_of(inputs)
        rows.take_rows(source, np.arange(len(source)), out.shape[1], 1.0, rows_of(out))

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        rows.rms_norm(rows_of(inputs), array_of(norm.scale), norm.groups, norm.epsilon, rows_of(out))

    def add_rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor, scale: float = 1) -> None:
        rows.add_rms_norm(rows_of(inputs), array_of(norm.scale), norm.groups, norm.epsilon, float(scale), rows_of(out))

    def layer_norm(self, inputs: Tensor, norm: LayerNorm, out: Tensor) -> None:
        rows.layer_norm(rows_of(inputs), array_of(norm.scale), array_of(norm.bias), norm.epsilon, rows_of(out))

    def gate(self, values: Tensor, gates: Tensor, function: Function, out: Tensor) -> None:
        rows.gate(rows_of(values), rows_of(gates), out.shape[1], gates.shape[1] == 1, curve_of(function), rows_of(out))

    # Products

    def weight_dtype(self, matrix: Tensor) -> torch.dtype:
        can_widen = matrix.dtype == torch.bfloat16 or (matrix.dtype == torch.float16 and HAS_FLOAT16)
        return matrix.dtype if can_widen and self.dtype == torch.float32 and matrix.shape[-1] % 2 == 0 else self.dtype

    def pack(
        self, matrix: Tensor | Quantized, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Weight:
        return self._packer.pack(matrix, bias, activation)

    def pack_tied(self, matrix: Tensor) -> tuple[Any, Weight]:
        stays = matrix.dtype == torch.bfloat16 and matrix.shape[1] % 2 == 0
        panels = self._packer.pack(matrix if stays else matrix.to(self.dtype), None)
        return panels, panels

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        assert isinstance(weight, Panels)
        self._multiply(array_of(inputs), weight, weight.mode, weight.curve, array_of(out))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        assert isinstance(weight, Panels)
        self._multiply(array_of(inputs), weight, linear.ADD, weight.curve, array_of(out))

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        assert isinstance(weight, Panels)
        assert not isinstance(masks, Tensor)
        mode, curve = (linear.ACTIVATE, curve_of("softcap", 1, softcap)) if softcap else (linear.WRITE, weight.curve)
        self._multiply(array_of(inputs), weight, mode, curve, array_of(out), _NO_MASKS if masks is None else masks)

    def _multiply(
        self, inputs: Array, weight: Panels, mode: int, curve: Array, out: Array, masks: Array = _NO_MASKS
    ) -> None:
        operands = self._operands(inputs, weight)
        linear.multiply(
            operands, weight.cells, weight.unpacking, weight.offsets, masks, mode, curve, out, self._progress
        )

    def _operands(self, inputs: Array, weight: Panels) -> Array:
        if weight.limits is None:
            return inputs
        rounded = self._rounded.matrix(len(inputs), len(weight.limits) * integers.GROUP_CELLS, np.int32)
        integers.quantize_rows(inputs, weight.limits, rounded)
        return rounded

    def pack_heads(self, matrices: Tensor) -> Panels:
        return self._packer.pack_stack(matrices, None)

    def head_linear(self, inputs: Tensor, packed: Panels, out: Tensor) -> None:
        heads, sources = len(packed.cells), array_of(inputs)
        if len(sources):
            chosen = np.arange(len(sources) * heads).reshape(-1, heads) % heads
            sources, targets = sources.reshape(chosen.size, -1), array_of(out).reshape(chosen.size, -1)
            order = grouped.sort_entries(chosen, 0, heads, _band_rows(sources.strides[0]))
            self._multiply_groups(sources, _NO_SHARES, order, packed, targets)

    def _multiply_groups(
        self, inputs: Array, factors: Array, order: tuple[Array, Array], stack: Panels, out: Array
    ) -> None:
        grouped.multiply_groups(
            *(self._operands(inputs, stack), factors, order[0], order[1]),
            *(stack.cells, stack.unpacking, stack.offsets, stack.mode, stack.curve, out, self._threads),
        )

    # Experts

    def pack_router(self, matrix: Tensor, bias: Tensor | None = None) -> list[Panels]:
        """Pack a router as its matrix rounded to `dtype`, plus a second matrix with any rounding error."""
        rounded = matrix.to(self.dtype)
        parts = [self._packer.pack(rounded, bias)]
        if (rest := matrix - rounded).any():
            parts.append(self._packer.pack(rest.to(self.dtype), None))
        return parts

    def route(self, inputs: Tensor, router: list[Panels], routing: Routing) -> tuple[Tensor, Tensor]:
        tokens = array_of(inputs)
        scores = self._results.matrix(len(tokens), router[0].outputs, np.float32)
        for part, mode in zip(router, (linear.WRITE, linear.ADD), strict=False):
            self._multiply(tokens, part, mode, part.curve, scores)
        chosen, shares = (np.empty((len(tokens), routing.per_token), dtype) for dtype in (np.int64, np.float32))
        choose_experts(
            *(scores, routing.function == "softmax", _optional(routing.bias), routing.groups, routing.kept_groups),
            *(bool(routing.normalized), array_of(routing.scales), chosen, shares),
        )
        return torch.from_numpy(chosen), torch.from_numpy(shares)

    def pack_experts(
        self, matrices: Tensor | Sequence[Quantized], biases: Tensor | None = None, activation: Activation | None = None
    ) -> Panels:
        return self._packer.pack_stack(matrices, biases, activation)

    def add_experts(self, inputs: Tensor, experts: Experts, chosen: Tensor, shares: Tensor, out: Tensor) -> None:
        tokens, choices = array_of(inputs), array_of(chosen)
        if not len(tokens):
            return
        inner = self._inner.matrix(choices.size, experts.up.outputs, tokens.dtype)
        results = self._results.matrix(choices.size, experts.down.outputs, np.float32)
        before, after = (array_of(shares), _NO_SHARES) if experts.scales_inputs else (_NO_SHARES, array_of(shares))
        order = grouped.sort_entries(
            choices, experts.first, experts.count, _band_rows(max(tokens.strides[0], inner.strides[0]))
        )
        self._multiply_groups(tokens, before, order, experts.up, inner)
        self._multiply_groups(inner, _NO_SHARES, order, experts.down, results)
        grouped.add_entries(results, choices, experts.first, experts.count, after, array_of(out))

    # Attention

    def plan(self, batch: Batch) -> CpuPlan:
        return CpuPlan(batch, torch.from_numpy(batch.positions), torch.from_numpy(batch.slots()))

    def cache_dtype(self, layer: Attention) -> torch.dtype:
        return torch.bfloat16 if self._has_narrow_cache and layer.head_size % 2 == 0 else self.dtype

    def block_shape(self, layer: Attention) -> tuple[int, ...]:
        return layer.kv_heads, BLOCK_SIZE * COLUMNS * (_panels(layer.head_size) + _panels(layer.value_size))

    def copy_blocks(self, memory: Tensor, copies: list[tuple[int, int, int]]) -> None:
        array = array_of(memory)
        for source, target, length in copies:
            array[target : target + length] = array[source : source + length]

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary, cache: Tensor | None, plan: Plan) -> None:
        query_norm = key_norm = value_norm = _NO_VECTOR
        epsilon = 0.0
        if norm := rotary.query_norm:
            query_norm, epsilon = array_of(norm.scale), norm.epsilon
        if norm := rotary.key_norm:
            key_norm, epsilon = array_of(norm.scale), norm.epsilon
        if norm := rotary.value_norm:
            value_norm, epsilon = array_of(norm.scale), norm.epsilon
        kv_heads, blocks = (0, self._no_cache) if cache is None else (layer.kv_heads, rows_of(cache))
        cache_kernels.rotate_and_store(
            *(rows_of(qkv), layer.heads, kv_heads, layer.head_size, query_norm, key_norm, value_norm, epsilon),
            *(_optional(rotary.angles, _NO_ANGLES), _optional(rotary.query_scales), array_of(plan.slots), blocks),
        )

    def store_latent(
        self, queries: Tensor, keys: Tensor, layer: Attention, rotary: Rotary, cache: Tensor, plan: Plan
    ) -> None:
        norm, slots = rotary.key_norm, array_of(plan.slots)
        scale, epsilon = (array_of(norm.scale), norm.epsilon) if norm else (_NO_VECTOR, 0.0)
        cache_kernels.rotate_and_store_latent(
            *(rows_of(queries), rows_of(keys), layer.heads, layer.latent, scale, epsilon),
            *(_optional(rotary.angles, _NO_ANGLES), slots, rows_of(cache)),
            self._results.matrix(len(slots), layer.head_size, np.float32),
        )

    def attend(
        self, qkv: Tensor, layer: Attention, cache: Tensor, plan: Plan, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        assert isinstance(plan, CpuPlan)
        arguments = plan.arguments.get(layer)
        if arguments is None:
            arguments = plan.arguments[layer] = self._attention_arguments(layer, plan.batch)
        attention.attend(rows_of(qkv), rows_of(cache), _optional(sinks), *arguments, array_of(out))

    def attend_within(
        self, qkv: Tensor, layer: Attention, angles: Tensor | None, biases: Tensor | None, plan: Plan, out: Tensor
    ) -> None:
        if angles is not None:  # The keys follow the queries, so rotate them as extra query heads.
            self.store(qkv, replace(layer, heads=2 * layer.heads), Rotary(angles=angles), None, plan)
        batch, size = plan.batch, layer.head_size
        lengths, tops = np.diff(batch.starts), np.flatnonzero(batch.positions % encoder_attention.RUN == 0)
        runs = np.column_stack([tops - batch.positions[tops], np.repeat(lengths, lengths)[tops], batch.positions[tops]])
        groups = -(-int(lengths.max()) // LANES)
        shapes = (groups, size, LANES), (-(-size // LANES), groups * LANES, LANES), (ROWS, groups * LANES)
        rules = layer.heads, size, (layer.window or len(qkv) + 1) - 1, float(layer.scale)
        keys, values, weights = (self._for_each_thread(torch.float32, *shape) for shape in shapes)
        encoder_attention.attend_within(
            array_of(qkv), runs, rules, _optional(biases, _NO_SHARES), keys, values, weights, array_of(out)
        )

    def _attention_arguments(self, layer: Attention, batch: Batch) -> _AttentionArguments:
        positions, group = batch.positions, layer.heads // layer.kv_heads
        spans = np.zeros((len(positions), 2), np.int64)
        spans[:, 1] = batch.last_visible if layer.bidirectional and batch.last_visible is not None else positions
        if layer.chunk:
            spans[:, 0] = positions - positions % layer.chunk
        elif layer.window:
            spans[:, 0] = np.maximum(positions + 1 - layer.window, 0)
        longest = max(1, min(attention.RUN, attention.RUN_ROWS // group))
        # Shorter runs keep all threads busy in a small batch.
        run = max(1, min(longest, len(positions) // (4 * self._threads) * 2))
        visits = attention.plan_visits(spans, batch.sequence_of_tokens(), batch.block_tables, run)
        rules = (
            run,
            layer.kv_heads,
            group,
            layer.head_size,
            layer.value_size,
            float(layer.scale),
            float(layer.softcap or 0),
        )
        if layer not in self._attention_scratch:
            new, height = self._for_each_thread, -(-longest * group // 8) * 8 + GUARD_ROWS
            self._attention_scratch[layer] = (
                new(self.dtype, height, layer.head_size),
                new(torch.int64, height, 2),
                new(torch.float32, height, 2, LANES),
                new(torch.float32, _panels(layer.value_size), height, COLUMNS),
                new(self.dtype, ROWS + GUARD_ROWS, BLOCK_SIZE),
            )
        return spans, *visits, rules, self._attention_scratch[layer]

    # Recurrent layers

    def state_size(self, layer: Recurrence) -> int:
        (layout,) = layout_of(layer, self.dtype.itemsize)
        return int(layout["parts"] * layout["size"]) * self.dtype.itemsize // 4

    def recur(self, projected: Tensor, layer: Recurrence, states: Tensor, plan: StatePlan, out: Tensor) -> None:
        layouts, batch = layout_of(layer, self.dtype.itemsize), plan.batch
        slots = layouts, rows_of(states).view(self._array_type), batch.starts, batch.sources, batch.targets
        taps, scratch = (
            (array_of(layer.convolution.weight), array_of(layer.convolution.bias)),
            self._scratch_for(layouts),
        )
        if isinstance(layer, ShortConvolution):
            convolution.convolve_short(rows_of(projected), *taps, *slots, scratch[0], rows_of(out))
            return
        if isinstance(layer, DeltaNet):
            own = _NO_VECTOR, array_of(layer.norm.scale), float(layer.norm.epsilon), 0.0, math.inf
        else:
            own = array_of(layer.skip), _NO_VECTOR, 0.0, float(layer.step_limits[0]), float(layer.step_limits[1])
        parameters = *taps, array_of(layer.decay), array_of(layer.step_bias), *own
        scan.scan(rows_of(projected), parameters, *slots, scratch, rows_of(out))

    def _scratch_for(self, layouts: Array) -> scan.Scratch:
        key = layouts.tobytes()
        if key not in self._scan_scratch:
            new, (layout,) = self._for_each_thread, layouts
            self._scan_scratch[key] = (
                new(self.dtype, layout["size"]),
                new(self.dtype, PERIOD, layout["key_room"]),
                new(torch.float32, PERIOD, layout["key_room"]),
                new(torch.float32, PERIOD, layout["heads"], layout["head_room"]),
                new(torch.float32, PERIOD, scan.NOTES, LANES),
            )
        return self._scan_scratch[key]

    # Sampling

    def apply_masks(self, logits: Tensor, masks: Masks | Tensor) -> None:
        assert not isinstance(masks, Tensor)
        sampling.apply_masks(array_of(logits), masks)

    def sample(self, logits: Tensor, rows: NDArray[np.void]) -> list[int]:
        tokens = np.empty(len(rows), np.int64)
        heaps = np.empty((self._threads, min(int(rows["top_k"].max()), logits.shape[1]) + LANES), np.float32)
        sampling.sample(array_of(logits), rows, heaps, tokens)
        return tokens.tolist()


def _panels(size: int) -> int:
    return -(-size // COLUMNS)


def _band_rows(row_bytes: int) -> int:
    return max(8 * ROWS, linear.INPUT_BYTES_IN_CACHE // row_bytes)


def _optional(tensor: Tensor | None, absent: Array = _NO_VECTOR) -> Array:
    return absent if tensor is None else array_of(tensor)
