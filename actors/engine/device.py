"""The kernels, the number type and the size of the KV cache that suit a device."""

import math
import os
from typing import Any

import torch

from ...kernels.batch import BLOCK_SIZE
from ...kernels.reference import Attention, Kernels
from ...params.config import EngineConfig
from .blocks import blocks_for

GIB = 2**30
STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
"""The default of `max_num_batched_tokens`."""
CPU_CACHE_BYTES = GIB
CPU_CACHE_TOKENS = 16384


def choose_kernels(config: EngineConfig, model_config: Any) -> Kernels:
    own_dtype = getattr(model_config, "dtype", None) or torch.float32
    dtype = own_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available()):
        if not torch.cuda.is_available():
            raise ValueError("device is cuda, but torch finds no GPU on this worker")
        return Kernels(torch.device("cuda", 0), dtype)

    from ...kernels.cpu.backend import CpuKernels
    from ...kernels.cpu.jit import HAS_BFLOAT16

    threads = max(1, (config.cpus_per_replica or torch.get_num_threads()) // config.tensor_parallel_size)
    torch.set_num_threads(threads)
    if config.dtype == "auto" and not (dtype == torch.bfloat16 and HAS_BFLOAT16):
        dtype = torch.float32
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


def cache_blocks(config: EngineConfig, kernels: Kernels, layers: list[Attention], max_model_len: int) -> int:
    """How many blocks the KV cache gets, once the weights are loaded."""
    block_bytes = sum(math.prod(kernels.block_shape(layer)) for layer in layers) * kernels.dtype.itemsize
    budget = config.kv_cache_memory_bytes
    if budget is None and kernels.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        budget = int(free - total * (1 - config.gpu_memory_utilization)) - 2 * GIB
    elif budget is None:
        wanted = max(CPU_CACHE_BYTES, blocks_for(max(CPU_CACHE_TOKENS, max_model_len)) * block_bytes)
        budget = min(wanted, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
    blocks, needed = max(budget, 0) // block_bytes, blocks_for(config.max_model_len or 1)
    if blocks < needed:
        raise ValueError(
            f"the KV cache has room for {blocks * BLOCK_SIZE} tokens, and max_model_len is "
            f"{config.max_model_len or max_model_len}: lower that, or set kv_cache_memory_bytes to at least "
            f"{needed * block_bytes}"
        )
    # The second half of this bound is room for cached prefixes.
    return min(blocks, 2 * config.max_num_seqs * blocks_for(max_model_len))
