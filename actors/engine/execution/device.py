"""The kernels, the number type and the size of the KV cache that suit a device."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch

from ....kernels.batch import BLOCK_SIZE
from ....kernels.reference import Attention, Kernels
from ....params.config import EngineConfig
from ..scheduling.block_pool import blocks_for
from . import gpu
from .ranks import Ranks

GIB = 2**30
STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
"""The default of `max_num_batched_tokens`."""
CPU_CACHE_BYTES = GIB
CPU_CACHE_TOKENS = 16384


def choose_kernels(config: EngineConfig, model_config: Any, ranks: Ranks) -> Kernels:
    own_dtype = getattr(model_config, "dtype", None) or torch.float32
    dtype = own_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if device := gpu.find_gpu(config):
        if config.dtype == "auto" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
            dtype = torch.float16
        return gpu.checked_kernels(device, dtype, model_config.get_text_config(), ranks)

    from ....kernels.cpu.backend import CpuKernels
    from ....kernels.cpu.jit import HAS_BFLOAT16, HAS_MATRIX_UNIT
    from ....kernels.cpu.matrix_unit import MatrixUnitKernels

    threads = max(1, (config.cpus_per_replica or torch.get_num_threads()) // config.tensor_parallel_size)
    torch.set_num_threads(threads)
    if config.dtype == "auto" and not (dtype == torch.bfloat16 and HAS_BFLOAT16):
        dtype = torch.float32
    if dtype == torch.bfloat16 and HAS_MATRIX_UNIT:
        return MatrixUnitKernels(threads)
    return Kernels(torch.device("cpu"), dtype) if dtype == torch.float16 else CpuKernels(dtype, threads)


def step_tokens(config: EngineConfig, kernels: Kernels, max_model_len: int) -> int:
    """The most tokens that one step computes."""
    default = STEP_TOKENS[kernels.device.type]
    if config.enable_chunked_prefill:
        return config.max_num_batched_tokens or default
    if (config.max_num_batched_tokens or max_model_len) < max_model_len:
        raise ValueError(
            f"without chunked prefill, max_num_batched_tokens ({config.max_num_batched_tokens}) "
            f"must be at least max_model_len ({max_model_len})"
        )
    return config.max_num_batched_tokens or max(default, max_model_len)


def require_room(config: EngineConfig, kernels: Kernels, parameters: int) -> None:
    """Refuse weights that cannot fit, before any are read."""
    needed = parameters * kernels.dtype.itemsize
    if kernels.device.type == "cuda":
        room, limit = gpu.spare_bytes(config), f"gpu_memory_utilization={config.gpu_memory_utilization} leaves"
        advice = "raise tensor_parallel_size, or use a smaller model or larger GPUs"
    else:
        room, limit = _host_bytes() // config.tensor_parallel_size, "the machine has"
        advice = "use a smaller model or a larger machine"
    if needed > room:
        narrower = "set dtype to bfloat16, " if kernels.dtype == torch.float32 else ""
        raise ValueError(
            f"{config.model} does not fit: with tensor_parallel_size={config.tensor_parallel_size}, each rank needs "
            f"{needed / GIB:.1f} GiB for weights, and {limit} {max(room, 0) / GIB:.1f} GiB; {narrower}{advice}"
        )


def cache_blocks(
    config: EngineConfig,
    kernels: Kernels,
    layers: list[Attention],
    max_model_len: int,
    largest_step: Callable[[], None],
) -> int:
    """How many blocks the KV cache gets, once the weights are loaded."""
    block_bytes = sum(math.prod(kernels.block_shape(layer)) for layer in layers) * kernels.dtype.itemsize
    budget, remedy = config.kv_cache_memory_bytes, "set kv_cache_memory_bytes to at least {}"
    if budget is None and kernels.device.type == "cuda":
        budget = gpu.cache_bytes(config, largest_step)
        remedy = "raise gpu_memory_utilization or tensor_parallel_size until {} bytes are left for it"
    elif budget is None:
        wanted = max(CPU_CACHE_BYTES, blocks_for(max(CPU_CACHE_TOKENS, max_model_len)) * block_bytes)
        budget = min(wanted, _host_bytes() // 4 // config.tensor_parallel_size)
    blocks, needed = max(budget, 0) // block_bytes, blocks_for(config.max_model_len or 1)
    if blocks < needed:
        raise ValueError(
            f"the KV cache has room for {blocks * BLOCK_SIZE} tokens, and max_model_len is "
            f"{config.max_model_len or max_model_len}: lower that, or {remedy.format(needed * block_bytes)}"
        )
    # The second half of this bound is room for cached prefixes.
    return min(blocks, 2 * config.max_num_seqs * blocks_for(max_model_len))


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
