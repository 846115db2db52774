"""The tuned kernels behind the interface of the reference."""

import math
from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..batch import BLOCK_SIZE, Batch, Masks
from ..reference import Attention, Kernels, Norm, Plan, Rotary, Weight
from . import attention, linear, rows, sampling
from . import cache as cache_kernels
from .jit import Array
from .simd import LANES
from .tile import COLUMNS, ROWS

PAGE_BYTES = 4096
SLAB_BYTES = 2**27
_NO_MASKS = np.empty((0, 0), np.uint32)
_NO_TABLE = np.empty((0, 0, 0), np.float32)
_NO_WINDOW = 2**40


@dataclass(slots=True)
class CpuPlan(Plan):
    run: int
    visits: Array
    visit_starts: Array


class CpuKernels(Kernels):
    """For float32 and bfloat16. Sums are float32 either way. Use it from the thread that made it."""

    free_tokens = 32

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.sum_dtype = torch.float32
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        self._free_space = np.empty(0, np.uint8)
        self._progress = np.zeros((self._threads, 16), np.int64)
        self._attention_scratch: dict[Attention, attention.Scratch] = {}
        self._no_scale = _array(torch.empty(0, dtype=dtype))

    def plan(self, batch: Batch) -> CpuPlan:
        tensors = map(torch.from_numpy, (batch.tokens, batch.positions, batch.slots(), batch.logit_rows))
        # Shorter runs keep all threads busy in a small batch.
        run = max(1, min(attention.RUN, len(batch.tokens) // (4 * self._threads) * 2))
        visits = attention.plan_visits(batch.positions, batch.sequence_of_tokens(), batch.block_tables, run)
        return CpuPlan(batch, next(tensors), next(tensors), next(tensors), next(tensors), run, *visits)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        def in_panels(values: Tensor) -> Tensor:
            parts = values.reshape(2 if gated else 1, -1, values.shape[1])
            width = COLUMNS // len(parts)
            if missing := -parts.shape[1] % width:
                parts = functional.pad(parts, (0, 0, 0, missing))
            return parts.reshape(len(parts), -1, width, parts.shape[2]).transpose(0, 1).flatten(1, 2)

        if matrix.shape[1] % 2 and self.dtype == torch.bfloat16:
            raise ValueError(f"a layer has an odd number of inputs, {matrix.shape[1]}; use dtype float32")
        cells = matrix.contiguous().view(torch.int32)
        cells = in_panels(cells).transpose(1, 2)
        panels = self.zeros(cells.shape, torch.int32).copy_(cells).view(self.dtype)
        offsets = torch.zeros(len(matrix)) if bias is None else bias.float()
        return Weight(panels, in_panels(offsets[:, None])[..., 0].contiguous(), len(matrix) // (2 if gated else 1))

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """In huge pages, which NumPy asks for and torch does not. A step strides through more than the TLB spans."""
        size = math.prod(shape) * dtype.itemsize
        if self._free_space.size < size:
            slab = np.zeros(max(size, SLAB_BYTES) + PAGE_BYTES, np.uint8)
            self._free_space = slab[-slab.ctypes.data % PAGE_BYTES :]
        memory, self._free_space = self._free_space[:size], self._free_space[-(-size // PAGE_BYTES) * PAGE_BYTES :]
        return torch.from_numpy(memory).view(dtype).view(shape).zero_()

    def take_rows(self, source: Tensor, rows_: Tensor, out: Tensor) -> None:
        rows.take_rows(_array(source), _array(rows_), _array(out))

    def rms_norm(self, inputs: Tensor, norm: Norm, out: Tensor) -> None:
        rows.rms_norm(_array(inputs), _array(norm.scale), norm.epsilon, _array(out))

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        self._multiply(inputs, weight, _NO_MASKS, linear.WRITE, out)

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        self._multiply(inputs, weight, _NO_MASKS, linear.ADD, out)

    def gated_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        self._multiply(inputs, weight, _NO_MASKS, linear.GATE, out)

    def masked_linear(self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor) -> None:
        assert not isinstance(masks, Tensor)
        self._multiply(inputs, weight, _NO_MASKS if masks is None else masks, linear.WRITE, out)

    def _multiply(self, inputs: Tensor, weight: Weight, masks: Masks, mode: int, out: Tensor) -> None:
        assert weight.bias is not None
        panels, bias = _array(weight.matrix), _array(weight.bias)
        linear.multiply(_array(inputs), panels, bias, masks, mode, _array(out), self._progress)

    def block_shape(self, layer: Attention) -> tuple[int, ...]:
        return layer.kv_heads, 2, BLOCK_SIZE * _padded(layer.head_size)

    def copy_blocks(self, caches: list[Tensor], copies: list[tuple[int, int]]) -> None:
        for cache in map(_array, caches):
            for source, target in copies:
                cache[target] = cache[source]

    def store(self, qkv: Tensor, layer: Attention, rotary: Rotary | None, cache: Tensor, plan: Plan) -> None:
        table, query_scale, key_scale, epsilon = _NO_TABLE, self._no_scale, self._no_scale, 0.0
        if rotary is not None:
            table = _array(rotary.table)
            if rotary.query_norm is not None and rotary.key_norm is not None:
                query_scale, key_scale = _array(rotary.query_norm.scale), _array(rotary.key_norm.scale)
                epsilon = rotary.query_norm.epsilon
        heads, blocks = _array(qkv), _array(cache)
        cache_kernels.rotate_and_store(
            *(heads, layer.heads, layer.head_size, table, query_scale, key_scale, epsilon),
            *(plan.batch.positions, _array(plan.slots), blocks),
            np.empty((len(heads), layer.head_size), blocks.dtype),
        )

    def attend(self, qkv: Tensor, layer: Attention, cache: Tensor, plan: Plan, out: Tensor) -> None:
        assert isinstance(plan, CpuPlan)
        group, size = layer.heads // layer.kv_heads, layer.head_size
        rules = plan.run, group, size, layer.window or _NO_WINDOW, float(layer.scale), float(layer.softcap or 0)
        if layer not in self._attention_scratch:
            self._attention_scratch[layer] = self._new_attention_scratch(group, size)
        visits, scratch = (plan.visits, plan.visit_starts), self._attention_scratch[layer]
        attention.attend(_array(qkv), _array(cache), plan.batch.positions, *visits, rules, scratch, _array(out))

    def _new_attention_scratch(self, group: int, size: int) -> attention.Scratch:
        def new(dtype: torch.dtype, *shape: int) -> Array:
            return _array(torch.empty(self._threads, *shape, dtype=dtype))  # torch aligns it to a cache line.

        height = -(-attention.RUN * group // 8) * 8
        return (
            new(self.dtype, height, size),
            new(torch.int64, height),
            new(torch.float32, height, 2, LANES),
            new(torch.float32, _padded(size) // COLUMNS, height, COLUMNS),
            new(self.dtype, ROWS, BLOCK_SIZE),
        )

    def apply_masks(self, logits: Tensor, masks: Masks | Tensor) -> None:
        assert not isinstance(masks, Tensor)
        sampling.apply_masks(_array(logits), masks)

    def sample(self, logits: Tensor, rows: NDArray[np.void]) -> list[int]:
        tokens = np.empty(len(rows), np.int64)
        heaps = np.empty((self._threads, min(int(rows["top_k"].max()), logits.shape[1]) + LANES), np.float32)
        sampling.sample(_array(logits), rows, heaps, tokens)
        return tokens.tolist()


def _padded(head_size: int) -> int:
    return -(-head_size // COLUMNS) * COLUMNS


def _array(tensor: Tensor) -> Array:
    """The tensor's memory, for numba. The view is remembered, since making it costs more than a small kernel."""
    try:
        return tensor.__dict__["array"]
    except KeyError:
        assert tensor.is_contiguous()
        plain = tensor.detach()
        array = tensor.__dict__["array"] = (
            plain.view(torch.uint16) if plain.dtype == torch.bfloat16 else plain
        ).numpy()
        return array
