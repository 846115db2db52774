"""Checks that a model's weights fit its device, and sizes the KV cache."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import InputError
from ..scheduling.cache_kinds import PageLayout
from . import gpu

GIB = 2**30
CPU_CACHE_BYTES = GIB
CPU_CACHE_TOKENS = 16384
CPU_CACHE_SEQUENCES = 64
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def require_room(config: EngineConfig, kernels: Kernels, needed: int) -> None:
    """Raise InputError if `needed` bytes of weights cannot fit on the device. Call it before any are read."""
    if kernels.device.type == "cuda":
        room, limit = gpu.spare_bytes(config), f"gpu_memory_utilization={config.gpu_memory_utilization} leaves"
        advice = "raise tensor_parallel_size, or use a smaller model or larger GPUs"
    else:
        room, limit = host_bytes() // config.tensor_parallel_size, "the machine has"
        advice = "use a smaller model or a larger machine"
    if needed > room:
        narrower = "set dtype to bfloat16, " if kernels.dtype == torch.float32 else ""
        raise InputError(
            f"{config.model} does not fit: with tensor_parallel_size={config.tensor_parallel_size}, each rank needs "
            f"{needed / GIB:.1f} GiB for weights, and {limit} {max(room, 0) / GIB:.1f} GiB; {narrower}{advice}"
        )


def cache_pages(
    config: EngineConfig,
    kernels: Kernels,
    layout: PageLayout,
    max_model_len: int,
    step_tokens: int,
    largest_step: Callable[[], None],
    set_aside: int = 0,
) -> int:
    """Return how many pages the KV cache gets, once the weights are loaded. A GPU keeps `set_aside` bytes free."""
    budget, remedy = config.kv_cache_memory_bytes, "set kv_cache_memory_bytes to at least {}"
    if budget is None and kernels.device.type == "cuda":
        budget = gpu.cache_bytes(config, largest_step, set_aside)
        remedy = "raise gpu_memory_utilization or tensor_parallel_size until {} bytes are left for it"
    elif budget is None:
        many_short = CPU_CACHE_SEQUENCES * layout.bytes_for(CPU_CACHE_TOKENS // CPU_CACHE_SEQUENCES)
        wanted = max(CPU_CACHE_BYTES, many_short, layout.pages_for(max_model_len, step_tokens) * layout.page_bytes)
        budget = min(wanted, host_bytes() // 4 // config.tensor_parallel_size)
    pages, needed = max(budget, 0) // layout.page_bytes, layout.pages_for(config.max_model_len or 1, step_tokens)
    if pages < needed:
        raise InputError(
            f"the KV cache has room for {layout.longest_sequence(pages, max_model_len, step_tokens)} tokens, and "
            f"max_model_len is {config.max_model_len or max_model_len}: lower that, or "
            f"{remedy.format(needed * layout.page_bytes)}"
        )
    # The second half of this bound is room for cached prefixes.
    return min(pages, 2 * config.max_num_seqs * layout.pages_for(max_model_len, step_tokens))


def host_bytes() -> int:
    """Return the machine's memory, or the lowest limit of this process's cgroup and its ancestors if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        root, name = (CGROUPS / controllers, "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        own = Path(path.lstrip("/"))
        files = [root / group / name for group in (own, *own.parents)]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)
