"""The CUDA backend: the reference's interface on Triton kernels. Torch does plain matrix products and conversions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..batch import BLOCK_SIZE, Batch, Integers, Masks, StateBatch
from ..quantized import Quantized
from ..reference import Kernels, Plan, StatePlan
from ..specs import (
    Activation,
    Attention,
    DeltaNet,
    Experts,
    Function,
    LayerNorm,
    Mamba,
    Norm,
    Recurrence,
    Rotary,
    Routing,
    ShortConvolution,
    Weight,
)
from . import attention, fp8, recurrence, sampling, tuning
from . import cache as cache_kernels
from . import experts as expert_kernels
from . import quantized_products as quantized
from . import routing as routing_kernels
from . import rows as row_kernels
from .jit import cdiv, padded
from .plan import CudaPlan, CudaStatePlan, Upload, lay_out, lay_out_states, with_length
from .tiles import NARROW_TOKENS, WIDE_TOKENS
from .tuning import COLUMNS, Gpu, Tile, heads_at_once, row_warps


class CudaKernels(Kernels):
    """Runs a model's operations on an NVIDIA GPU. Only `sample` waits for the device.

    Methods that take only tensors and fixed plans can be recorded in a CUDA graph.
    """

    recordable = asynchronous = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu | None = None) -> None:
        super().__init__(device, dtype)
        self.gpu = gpu or Gpu.of(device)
        self.multiplies_in_fp8 = dtype.itemsize == 2
        """Whether dense FP8 weights use FP8 tensor cores where possible, which also quantizes their activations."""

    # Rows

    def take_rows(self, source: Tensor, rows: Tensor, out: Tensor, scale: float = 1) -> None:
        row_kernels.take_rows[_elementwise(out)](source, rows, out, out.shape[1], float(scale), COLUMNS)

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        _norm(inputs, norm, out, None)

    def add_rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor, scale: float = 1) -> None:
        _norm(inputs, norm, out, float(scale))

    def layer_norm(self, inputs: Tensor, norm: LayerNorm, out: Tensor) -> None:
        size = inputs.shape[1]
        row_kernels.layer_norm[(len(inputs),)](
            inputs, norm.scale, norm.bias, out, size, norm.epsilon, padded(size), num_warps=row_warps(padded(size))
        )

    def gate(self, values: Tensor, gates: Tensor, function: Function, out: Tensor) -> None:
        _gate(values, gates, Activation(function), out)

    # Products

    def pack(
        self, matrix: Tensor | Quantized, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Weight:
        weight = super().pack(matrix if isinstance(matrix, Tensor) else quantized.by_group(matrix), bias, activation)
        return fp8.for_tensor_cores(weight, self.gpu) if self.multiplies_in_fp8 else weight

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        if isinstance(weight, fp8.Fp8Weight):
            _activate(fp8.multiply(inputs, weight), weight.activation, out)
            return
        if quantized.is_fused(weight, len(inputs)):
            quantized.multiply(self.gpu, inputs, weight, out)
            return
        matrix = quantized.dense(weight.matrix, self.dtype)
        if weight.activation or out.dtype != inputs.dtype:
            _activate(functional.linear(inputs, matrix, weight.bias), weight.activation, out)
        elif weight.bias is None:
            torch.mm(inputs, matrix.T, out=out)
        else:
            torch.addmm(weight.bias, inputs, matrix.T, out=out)

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        if isinstance(weight, fp8.Fp8Weight):
            out += fp8.multiply(inputs, weight)
            return
        if quantized.is_fused(weight, len(inputs)):
            quantized.multiply(self.gpu, inputs, weight, out, add=True)
            return
        out.addmm_(inputs, quantized.dense(weight.matrix, self.dtype).T)
        if weight.bias is not None:
            out += weight.bias

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        if isinstance(weight.matrix, Quantized):
            quantized.multiply(self.gpu, inputs, weight, out)
        else:
            # bfloat16 would round logits above 16 to steps of 0.125, which coarsens confidences.
            if inputs.is_cuda:
                torch.mm(inputs, weight.matrix.T, out_dtype=torch.float32, out=out)
            else:  # Triton's interpreter runs on a CPU, where torch has no out_dtype.
                torch.mm(inputs.float(), weight.matrix.float().T, out=out)
            if weight.bias is not None:
                out += weight.bias
        if masks is not None or softcap:
            self._mask(out, masks, softcap)

    def head_linear(self, inputs: Tensor, packed: Any, out: Tensor) -> None:
        left, result = (each.unflatten(1, (len(packed), -1)).transpose(0, 1) for each in (inputs, out))
        torch.bmm(left, packed.mT, out=result)

    # Experts

    def route(self, inputs: Tensor, router: Weight, routing: Routing) -> tuple[Tensor, Tensor]:
        (tokens, size), count, groups = inputs.shape, router.outputs, routing.groups
        assert isinstance(router.matrix, Tensor)
        scores = inputs.new_empty(tokens, count, dtype=torch.float32)
        tile = tuning.router_tile(self.gpu, inputs.dtype if inputs.dtype == router.matrix.dtype else torch.float32)
        routing_kernels.score_experts[cdiv(tokens, tile.rows), cdiv(count, tile.columns)](
            *(inputs, router.matrix, router.bias, scores, tokens, count, size, tile.rows, tile.columns, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        shares = scores.new_empty(tokens, routing.per_token)
        chosen = torch.empty_like(shares, dtype=torch.int64)
        routing_kernels.choose_experts[(tokens,)](
            *(scores, routing.bias, routing.scales, chosen, shares, count, routing.per_token, routing.function),
            *(routing.normalized, groups, routing.kept_groups, padded(groups, 1), padded(count // groups)),
            num_warps=1,
        )
        return chosen, shares

    def pack_experts(
        self, matrices: Tensor | Sequence[Quantized], biases: Tensor | None = None, activation: Activation | None = None
    ) -> Any:
        outputs = len(matrices[0]) // (2 if activation and activation.gated else 1)
        stack = matrices.contiguous() if isinstance(matrices, Tensor) else quantized.by_group(Quantized.cat(matrices))
        return Weight(stack, None if biases is None else biases.contiguous(), outputs, activation)

    def add_experts(self, inputs: Tensor, experts: Experts, chosen: Tensor, shares: Tensor, out: Tensor) -> None:
        first, count, per_token = experts.first, experts.count, chosen.shape[1]
        pairs, starts = (chosen.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), count + 1))
        expert_kernels.group_pairs[(count,)](
            chosen, pairs, starts, len(pairs), first, tuning.GROUPING_LANES, num_warps=8
        )

        def multiply(values: Tensor, input_shares: Tensor | None, weight: Weight, pairs_per_input: int) -> Tensor:
            results, activation = values.new_empty(len(pairs), weight.outputs), weight.activation
            if isinstance(weight.matrix, Quantized):
                quantized.multiply_experts(self.gpu, values, input_shares, weight, pairs, starts, results)
                return results
            gated = activation is not None and activation.gated

            def launch(tile: Tile) -> None:
                tiles = len(pairs) // tile.rows + min(count, len(pairs))
                expert_kernels.multiply[cdiv(weight.outputs, tile.columns), tiles](
                    *(values, input_shares, weight.matrix, weight.bias, pairs, starts, results),
                    *(count, values.shape[1], weight.outputs, pairs_per_input, gated, *_constants(activation)),
                    *(padded(count), tile.rows, tile.columns, tile.depth),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                )

            shape = "experts", weight.matrix.shape, self.dtype, activation, tuning.size_class(len(pairs) / count)
            default = tuning.experts_tile(self.gpu, self.dtype, len(pairs) / count, gated=gated)
            self.gpu.tuner.launch(shape, default, launch, (results,))
            return results

        before, after = (shares, None) if experts.scales_inputs else (None, shares)
        results = multiply(multiply(inputs, before, experts.up, per_token), None, experts.down, 1)
        expert_kernels.add_shares[_elementwise(out)](
            results, chosen, after, out, first, count, per_token, out.shape[1], COLUMNS
        )

    # Attention

    def plan(self, batch: Batch) -> CudaPlan:
        return lay_out(batch, self.upload, self.gpu.multiprocessors, fixed=False)

    def fixed_plan(self, batch: Batch, buffer: Tensor) -> CudaPlan:
        """Build an attention plan for a CUDA graph in the int64 `buffer`.

        All fixed plans with the same number of tokens launch the same kernels.
        """
        return lay_out(batch, self._upload_to(buffer), self.gpu.multiprocessors, fixed=True)

    def copy_blocks(self, memory: Tensor, copies: list[tuple[int, int, int]]) -> None:
        if not copies:
            return
        units = np.array(copies, np.int64) // 16
        if len(copies) == 1 or _are_independent(units):
            grid = len(copies), cdiv(4 * int(units[:, 2].max()), tuning.COPY_WORDS)
            cache_kernels.copy_ranges[grid](memory, self.upload(units), tuning.COPY_WORDS)
        else:
            self.copy_blocks(memory, copies[: len(copies) // 2])
            self.copy_blocks(memory, copies[len(copies) // 2 :])

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary, cache: Tensor | None, plan: Plan) -> None:
        norms = rotary.query_norm, rotary.key_norm, rotary.value_norm
        epsilon = next((norm.epsilon for norm in norms if norm), 0.0)
        kv_heads, block_stride = (0, 0) if cache is None else (layer.kv_heads, cache.stride(0))
        columns = padded(layer.head_size)
        cache_kernels.rotate_and_store[len(qkv), cdiv(layer.heads + 2 * kv_heads, heads_at_once(columns))](
            *(*_strided(qkv), *(norm.scale if norm else None for norm in norms), rotary.angles, rotary.query_scales),
            *(cache, block_stride, plan.slots, layer.heads, kv_heads, layer.head_size, _angle_count(rotary), epsilon),
            *(heads_at_once(columns), columns),
            maxnreg=tuning.MOST_REGISTERS,
        )

    def store_latent(
        self, queries: Tensor, keys: Tensor, layer: Attention, rotary: Rotary, cache: Tensor, plan: Plan
    ) -> None:
        scale, epsilon = (rotary.key_norm.scale, rotary.key_norm.epsilon) if rotary.key_norm else (None, 0.0)
        columns = padded(layer.head_size - layer.latent)
        cache_kernels.rotate_and_store_latent[len(keys), 1 + cdiv(layer.heads, heads_at_once(columns))](
            *(*_strided(queries), *_strided(keys), scale, rotary.angles, *_strided(cache), plan.slots),
            *(layer.heads, layer.head_size, layer.latent, _angle_count(rotary), epsilon),
            *(heads_at_once(columns), columns, padded(layer.latent)),
        )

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
        assert isinstance(plan, CudaPlan)
        heads, size = layer.heads, layer.value_size
        parts = qkv.new_empty(plan.parts or 1, heads, size, dtype=torch.float32)
        masses = parts.new_empty(len(parts), heads)
        counted_sinks = (masses, 0) if sinks is None else (sinks, heads)
        last_visible = plan.last_visible if layer.bidirectional else plan.positions

        def launch(tiles: Tensor, programs: int, wide: bool, tile: Tile) -> None:
            slices = cdiv((WIDE_TOKENS if wide else NARROW_TOKENS) * heads // layer.kv_heads, tile.rows)
            if plan.is_fixed:
                programs = min(programs, tuning.fixed_programs(self.gpu, len(qkv), layer.kv_heads, slices, wide=wide))
            attention.attend[programs, layer.kv_heads, slices](
                *(*_strided(qkv), *_strided(cache), *counted_sinks, biases, plan.positions, last_visible),
                *(plan.block_tables, tiles, plan.order, plan.part_starts, parts, masses, out),
                *(heads, layer.kv_heads, layer.head_size, layer.latent, 0 if biases is None else biases.shape[1]),
                *(float(layer.scale), float(layer.softcap or 0), layer.window or 0, layer.chunk or 0),
                *(tile.rows, tile.columns, tile.depth, padded(layer.head_size - size)),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

        for tiles, programs, wide in (
            (plan.narrow_tiles, plan.narrow_room, False),
            (plan.wide_tiles, plan.wide_room, True),
        ):
            if programs:
                self.gpu.tuner.launch(
                    (layer, self.dtype, wide, plan.length_class if wide else 0),
                    tuning.attention_tile(self.gpu, self.dtype, layer, wide=wide),
                    partial(launch, tiles, programs, wide),
                    (out, parts, masses),
                    rows=WIDE_TOKENS * wide,
                    columns=BLOCK_SIZE,
                    depth=0,
                )
        if plan.parts:
            columns = padded(size)
            attention.merge_parts[len(qkv), cdiv(heads, heads_at_once(columns))](
                parts, masses, plan.part_starts, *counted_sinks, out, heads, size, heads_at_once(columns), columns
            )

    # Recurrent layers

    def plan_states(self, batch: StateBatch) -> CudaStatePlan:
        return lay_out_states(batch, self.upload, fixed=False)

    def fixed_state_plan(self, batch: StateBatch, buffer: Tensor) -> CudaStatePlan:
        """Build the recurrent layers' plan for a CUDA graph in the int64 `buffer`, like `fixed_plan`."""
        return lay_out_states(batch, self._upload_to(buffer), fixed=True)

    def recur(self, projected: Tensor, layer: Recurrence, states: Tensor, plan: StatePlan, out: Tensor) -> None:
        assert isinstance(plan, CudaStatePlan)
        convolution, is_short = layer.convolution, isinstance(layer, ShortConvolution)
        taps, channels = convolution.weight.shape
        convolved = out if is_short else projected.new_empty(len(projected), channels)
        recurrence.convolve[plan.piece_programs, cdiv(channels, tuning.CONVOLUTION_COLUMNS)](
            *(*_strided(projected), convolution.weight, convolution.bias, *_strided(states), plan.pieces, plan.targets),
            *(convolved, channels, taps, is_short, tuning.CONVOLUTION_COLUMNS),
        )
        if isinstance(layer, ShortConvolution):
            return

        heads, size = layer.heads, layer.head_size
        if isinstance(layer, Mamba):
            key_heads, key_size, skips, limits = layer.groups, layer.state_size, layer.skip, layer.step_limits
        else:
            key_heads, key_size, skips, limits = layer.key_heads, layer.key_size, None, (0, 0)
        columns = min(padded(size), tuning.STATE_WORDS // padded(key_size))
        recurrence.scan[cdiv(size, columns), heads, plan.sequence_programs](
            *(convolved, *_strided(projected), layer.decay, layer.step_bias, skips, *_strided(states)),
            *(plan.sequences, plan.targets, out, heads, key_heads, size, key_size, taps, *map(float, limits)),
            *(padded(key_size), columns),
            num_warps=1,
        )
        if isinstance(layer, DeltaNet):
            columns = padded(size)
            recurrence.norm_and_gate[len(out), cdiv(heads, heads_at_once(columns))](
                *(out, *_strided(projected[:, channels:]), layer.norm.scale),
                *(heads, size, layer.norm.epsilon, heads_at_once(columns), columns),
            )

    # Sampling

    def apply_masks(self, logits: Tensor, masks: Masks | Tensor) -> None:
        self._mask(logits, masks, None)

    def penalize(self, logits: Tensor, places: Integers, changes: NDArray[np.float32]) -> None:
        grid = (cdiv(len(places), COLUMNS),)
        sampling.penalize[grid](logits, self.upload(with_length(places)), self.upload(changes), COLUMNS)

    def sample(self, logits: Tensor, rows: NDArray[np.void]) -> list[int]:
        return self.draw(logits, rows).tolist()

    def draw(self, logits: Tensor, rows: NDArray[np.void]) -> Tensor:
        size, keys = logits.shape[1], rows["noise_key"]
        integers = [column.astype(np.uint32) for column in (keys, keys >> 32, rows["top_k"].clip(0, size))]
        floats = [rows[name].view(np.uint32) for name in ("temperature", "top_p", "min_p")]
        settings = self.upload(np.stack(integers + floats, axis=1).view(np.int32))
        tokens = torch.empty(len(rows), dtype=torch.int32, device=self.device)
        lanes = min(tuning.SAMPLING_LANES, padded(size))
        sampling.sample[(len(rows),)](logits, settings, tokens, size, lanes, num_warps=max(1, lanes // 256))
        return tokens

    def _mask(self, logits: Tensor, masks: Masks | Tensor | None, softcap: float | None) -> None:
        words, width = (None, 0) if masks is None else (self.mask_words(masks), masks.shape[1])
        sampling.mask_logits[_elementwise(logits)](logits, words, logits.shape[1], width, float(softcap or 0), COLUMNS)

    def _upload_to(self, buffer: Tensor) -> Upload:
        return lambda array: buffer[: len(array)].copy_(self.stage(array), non_blocking=True)


def _elementwise(out: Tensor) -> tuple[int, int]:
    return len(out), cdiv(out.shape[1], COLUMNS)


def _strided(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, tensor.stride(0)


def _constants(activation: Activation | None) -> tuple[Function | None, float, float]:
    return (activation.function, float(activation.alpha), float(activation.limit)) if activation else (None, 0, 0)


def _angle_count(rotary: Rotary) -> int:
    return 0 if rotary.angles is None else rotary.angles.shape[2]


def _norm(inputs: Tensor, norm: Norm, out: Tensor, sum_scale: float | None) -> None:
    size = inputs.shape[1] // norm.groups
    row_kernels.rms_norm[len(inputs), norm.groups](
        *(*_strided(inputs), norm.scale, *_strided(out), sum_scale, size, norm.epsilon, padded(size)),
        num_warps=row_warps(padded(size)),
    )


def _activate(sums: Tensor, activation: Activation | None, out: Tensor) -> None:
    size = out.shape[1]
    if activation and activation.gated:
        _gate(sums[:, size:], sums[:, :size], activation, out)
    else:
        row_kernels.activate[_elementwise(out)](sums, out, size, activation.function if activation else None, COLUMNS)


def _gate(values: Tensor, gates: Tensor, activation: Activation, out: Tensor) -> None:
    row_kernels.gate[_elementwise(out)](
        *(*_strided(values), *_strided(gates), *_strided(out)),
        *(out.shape[1], gates.shape[1] == 1, *_constants(activation), COLUMNS),
    )


def _are_independent(copies: Integers) -> bool:
    """Return whether no copy writes what another reads or writes."""
    sources, targets, lengths = copies[copies[:, 1].argsort()].T
    ends = targets + lengths
    reads_a_target = np.searchsorted(targets, sources + lengths) > np.searchsorted(ends, sources, side="right")
    return not ((ends[:-1] > targets[1:]).any() or reads_a_target.any())
