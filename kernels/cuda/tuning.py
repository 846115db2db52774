"""The kernels' default tile sizes, derived from the GPU's registers and shared memory. `Tuner` times alternatives."""

from bisect import bisect_left
from dataclasses import dataclass, field

import torch

from ..specs import Attention
from .jit import cdiv, padded
from .tuner import Tile as Tile
from .tuner import Tuner

COLUMNS = 1024
"""Values for each program of an elementwise kernel, or of one that rotates, norms or merges several heads."""
MOST_REGISTERS = 255
"""A thread's register limit. Unless told that it may use all, the assembler spills a few to reach a round number."""
COPY_WORDS = 4096
GROUPING_LANES = 2048
SAMPLING_LANES = 4096
CONVOLUTION_COLUMNS = 512
FIXED_SCANS = 64
"""The most sequences for which a CUDA graph starts scan programs. The programs stride through any further ones."""
STATE_WORDS = 2048
"""The values of a recurrent state that each program holds. A program is one warp, so a token's sums need no barrier."""
MOST_FUSED_TOKENS = 1024
"""With more tokens, the matrix is dequantized for torch's product. No CUDA graph has more, so none holds a copy."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """The GPU's properties that decide tile sizes, and its autotuner. The defaults are for Triton's interpreter."""

    capability: int = 89
    multiprocessors: int = 8
    shared_bytes: int = 99 * 1024
    tuner: Tuner = field(default_factory=Tuner, compare=False)

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls()
        facts = torch.cuda.get_device_properties(device)
        shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(10 * facts.major + facts.minor, facts.multi_processor_count, shared_bytes)

    def has_matrix_unit(self, dtype: torch.dtype) -> bool:
        """Return whether products in `dtype` use tensor cores. Triton needs sm_80, and float32 would lose precision."""
        return self.capability >= 80 and dtype.itemsize == 2


EXPANSION_TILE = Tile(0, 32, 128, 4, 1)


def attention_tile(gpu: Gpu, dtype: torch.dtype, layer: Attention, *, wide: bool) -> Tile:
    depth = padded(layer.value_size)
    if not gpu.has_matrix_unit(dtype):
        return Tile(16 if depth <= 256 else 8, 16, depth, 4 if depth <= 128 else 8, 1)
    keys, most_rows = (64, 128) if depth <= 128 else (32, 64) if depth <= 256 else (16, 32)
    rows = most_rows if wide else min(padded(layer.heads // layer.kv_heads), most_rows // 2)
    if rows == 128 and gpu.capability != 90:
        # Only sm_90 multiplies queries that stay in shared memory. Beside them and a bias, more keys would spill.
        keys = 16 if layer.biased else 32
    is_large = rows * depth > 4096
    return Tile(rows, keys, depth, 8 if is_large else 4, 2 if is_large and gpu.shared_bytes < 160 * 1024 else 3)


def fixed_programs(gpu: Gpu, tokens: int, kv_heads: int, slices: int, *, wide: bool) -> int:
    """Return how many attention tiles a CUDA graph starts at once: just enough to fill the GPU. Idle ones cost time."""
    return (
        cdiv(2 * gpu.multiprocessors, kv_heads * slices)
        if wide
        else max(tokens, cdiv(3 * gpu.multiprocessors, kv_heads))
    )


def router_tile(gpu: Gpu, dtype: torch.dtype) -> Tile:
    return Tile(32, 32, 128, 4, 4) if gpu.has_matrix_unit(dtype) else Tile(16, 32, 32, 4, 2)


def experts_tile(gpu: Gpu, dtype: torch.dtype, pairs_per_expert: float, *, gated: bool) -> Tile:
    """Return the default tile for a mixture-of-experts product. A gated product holds two such tiles.

    The tile is short while each expert has few tokens, since most of a tall one would be empty.
    """
    if gpu.capability == 90 and gpu.has_matrix_unit(dtype) and pairs_per_expert > 64:
        return Tile(128, 128 if gated else 256, 64, 8, 4)
    rows, columns = 16 if pairs_per_expert <= 32 else 64, 64 if gated else 128
    return Tile(rows, columns, 64, 4, 4) if gpu.has_matrix_unit(dtype) else Tile(rows, columns // 2, 16, 4, 2)


def quantized_tile(gpu: Gpu, dtype: torch.dtype, tokens: float, *, gated: bool) -> Tile:
    """Return the default tile for a quantized product. A gated product holds two such tiles.

    `tokens` counts the tokens of a dense layer, or of each expert.
    """
    if not gpu.has_matrix_unit(dtype):
        return Tile(16 if tokens <= 32 else 64, 32, 32, 4, 2)
    if tokens <= 16:
        return Tile(16, 64, 128, 4, 4)
    if tokens <= 64:
        return Tile(64, 64, 64, 4, 4)
    if not gated:
        return Tile(128, 128, 64, 8, 3)
    return Tile(128, 64, 64 if gpu.capability == 90 else 32, 4, 3)  # Elsewhere the tokens take registers too.


def size_class(tokens: float) -> int:
    """Return the bucket of a dense layer's or an expert's token count. Each bucket has its own autotuned tile."""
    return bisect_left((16, 32, 64, 256), tokens)


def length_class(keys: float) -> int:
    """Return the bucket of the mean number of keys that a step's prompts see. Each has its autotuned attention tile."""
    return bisect_left((1024, 4096), keys)


def product_parts(gpu: Gpu, programs: int, steps: int) -> int:
    """Return into how many parts to split a product along its inputs, so that each multiprocessor has two programs."""
    return max(1, min(8, 2 * gpu.multiprocessors // max(programs, 1), steps // 4))


def heads_at_once(columns: int) -> int:
    return max(1, COLUMNS // columns)


def row_warps(columns: int) -> int:
    """Return the number of warps for a program that holds a whole row of `columns` values."""
    return min(8, max(1, columns // 512))
