"""The Triton kernels behind the interface of the reference. Plain matrix products are torch's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from ..batch import BLOCK_SIZE, Batch, Integers, Masks
from ..reference import Attention, Kernels, Norm, Plan, Rotary, Weight
from . import attention, experts, rows, sampling
from . import cache as cache_kernels
from .jit import padded
from .plan import CudaPlan, lay_out, with_length
from .tiles import NARROW_TOKENS, WIDE_TOKENS

_COLUMNS = 1024
"""Values for each program of an elementwise kernel."""
_HEADS = 8
"""Heads for each program that rotates or merges."""
_TILE_BYTES = 2**14
"""Of a tile of keys. Several of those and the queries fit in the 99 KiB of shared memory of the smaller GPUs."""
_SAMPLING_LANES = 4096


class CudaKernels(Kernels):
    """Tensors are contiguous. Only `sample` waits for the device, so all else can be launched ahead or recorded."""

    recordable = asynchronous = True

    def plan(self, batch: Batch) -> CudaPlan:
        return lay_out(batch, self.upload, fixed=False)

    def fixed_plan(self, batch: Batch, buffer: Tensor) -> CudaPlan:
        """A plan in `buffer`. Any other of as many tokens and logit rows launches the very same kernels."""

        def upload(array: Integers) -> Tensor:
            return buffer[: len(array)].copy_(self.stage(array), non_blocking=True)

        return lay_out(batch, upload, fixed=True)

    def take_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(source, 0, rows, out=out)

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        size = inputs.shape[1]
        warps = 4 if size <= 2048 else 8
        rows.rms_norm[(len(inputs),)](inputs, norm.scale, out, size, norm.epsilon, padded(size), num_warps=warps)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        if weight.bias is None:
            torch.mm(inputs, weight.matrix.T, out=out)
        else:
            torch.addmm(weight.bias, inputs, weight.matrix.T, out=out)

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out.addmm_(inputs, weight.matrix.T)
        if weight.bias is not None:
            out += weight.bias

    def gated_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        both = functional.linear(inputs, weight.matrix, weight.bias)
        rows.gate[len(out), cdiv(weight.outputs, _COLUMNS)](both, out, weight.outputs, _COLUMNS)

    def masked_linear(self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor) -> None:
        logits = functional.linear(inputs, weight.matrix, weight.bias)
        if masks is None:
            out.copy_(logits)
        else:
            self._mask(logits, masks, out)

    def pack_experts(self, gate_up: Tensor, down: Tensor) -> Any:
        return gate_up.detach().contiguous(), down.detach().contiguous()

    def add_experts(self, inputs: Tensor, packed: Any, chosen: Tensor, shares: Tensor, out: Tensor) -> None:
        gate_up, down = packed
        (count, size, inner_size), (tokens, per_token) = down.shape, chosen.shape
        by_expert, pairs = chosen.flatten().sort()
        starts = torch.searchsorted(by_expert, torch.arange(count + 1, device=self.device))
        # Most of a tall tile is empty while each expert has few tokens.
        height = 16 if len(pairs) <= 32 * count else 64
        tiles = len(pairs) // height + min(count, len(pairs))

        def multiply(values: Tensor, weights: Tensor, outputs: int, pairs_per_input: int) -> Tensor:
            results, gated = values.new_empty(len(pairs), outputs), weights is gate_up
            width = 64 if gated else 128
            experts.multiply[cdiv(outputs, width), tiles](
                *(values, weights, pairs, starts, results, count, values.shape[1], outputs, pairs_per_input, gated),
                *(padded(count), height, width, 128 // self.dtype.itemsize),
            )
            return results

        results = multiply(multiply(inputs, gate_up, inner_size, per_token), down, size, 1)
        experts.add_shares[tokens, cdiv(size, _COLUMNS)](results, chosen, shares, out, count, per_token, size, _COLUMNS)

    def copy_blocks(self, caches: list[Tensor], copies: list[tuple[int, int]]) -> None:
        layers = np.array([(cache.data_ptr(), cache.stride(0) * cache.itemsize // 4) for cache in caches])
        grid = len(caches), cdiv(int(layers[:, 1].max()), _COLUMNS)
        cache_kernels.copy_blocks[grid](self.upload(layers), self.upload(with_length(np.array(copies))), _COLUMNS)

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary | None, cache: Tensor, plan: Plan) -> None:
        table, query_scale, key_scale, angles, epsilon = None, None, None, 0, 0.0
        if rotary is not None:
            table, angles = rotary.table, rotary.table.shape[2]
            if rotary.query_norm is not None and rotary.key_norm is not None:
                query_scale, key_scale = rotary.query_norm.scale, rotary.key_norm.scale
                epsilon = rotary.query_norm.epsilon
        cache_kernels.rotate_and_store[len(qkv), cdiv(layer.heads + 2 * layer.kv_heads, _HEADS)](
            *(qkv, plan.positions, plan.slots, table, query_scale, key_scale, cache),
            *(layer.heads, layer.kv_heads, layer.head_size, angles, epsilon, _HEADS, padded(layer.head_size)),
        )

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, plan: Plan, out: Tensor) -> None:
        assert isinstance(plan, CudaPlan)
        heads, size, columns = layer.heads, layer.head_size, padded(layer.head_size)
        parts = qkv.new_empty(plan.parts or 1, heads, size, dtype=torch.float32)
        masses = parts.new_empty(len(parts), heads)
        keys = max(16, min(BLOCK_SIZE, _TILE_BYTES // (columns * self.dtype.itemsize)))
        for tiles, programs, tokens, height in (
            (plan.narrow_tiles, plan.narrow_programs, NARROW_TOKENS, 16),
            (plan.wide_tiles, plan.wide_programs, WIDE_TOKENS, 2 * keys if self.dtype.itemsize == 2 else 16),
        ):
            if programs:
                attention.attend[programs, layer.kv_heads, cdiv(tokens * heads // layer.kv_heads, height)](
                    *(qkv, cache, plan.positions, plan.block_tables, tiles, plan.order, plan.part_starts),
                    *(parts, masses, out, heads, layer.kv_heads, size),
                    *(float(layer.scale), layer.window or 0, float(layer.softcap or 0), height, keys, columns),
                    num_warps=8 if height > 64 else 4,
                    num_stages=5 if height > 64 else 3,  # Half of the stages go to reading the block table.
                )
        if plan.parts:
            grid = len(qkv), cdiv(heads, _HEADS)
            attention.merge_parts[grid](parts, masses, plan.part_starts, out, heads, size, _HEADS, columns)

    def apply_masks(self, logits: Tensor, masks: Masks | Tensor) -> None:
        self._mask(logits, masks, logits)

    def penalize(self, logits: Tensor, places: Integers, changes: NDArray[np.float32]) -> None:
        grid = (cdiv(len(places), _COLUMNS),)
        sampling.penalize[grid](logits, self.upload(with_length(places)), self.upload(changes), _COLUMNS)

    def sample(self, logits: Tensor, rows: NDArray[np.void]) -> list[int]:
        return self.launch_sample(logits, rows)()

    def launch_sample(self, logits: Tensor, rows: NDArray[np.void]) -> Callable[[], list[int]]:
        size, keys = logits.shape[1], rows["noise_key"]
        integers = [column.astype(np.uint32) for column in (keys, keys >> 32, rows["top_k"].clip(0, size))]
        floats = [rows[name].view(np.uint32) for name in ("temperature", "top_p", "min_p")]
        settings = self.upload(np.stack(integers + floats, axis=1).view(np.int32))
        tokens = torch.empty(len(rows), dtype=torch.int32, device=self.device)
        lanes = min(_SAMPLING_LANES, padded(size))
        sampling.sample[(len(rows),)](logits, settings, tokens, size, lanes, num_warps=max(1, lanes // 256))
        on_host, copied = tokens.to("cpu", non_blocking=True), torch.get_device_module(self.device).Event()
        copied.record()

        def wait() -> list[int]:
            copied.synchronize()
            return on_host.tolist()

        return wait

    def _mask(self, logits: Tensor, masks: Masks | Tensor, out: Tensor) -> None:
        count, size = logits.shape
        words = self.mask_words(masks)
        sampling.mask_logits[count, cdiv(size, _COLUMNS)](logits, words, out, size, masks.shape[1], _COLUMNS)
