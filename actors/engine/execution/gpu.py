"""GPU start-up: self-checks the kernels, and measures the memory that is left for the KV cache."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from .advice import fallbacks, remedy_for_kernels, why_no_gpu
from .ranks import Ranks

LEAST_UNUSED_BYTES = 2**29
"""Kept free for what torch does not count: the driver's copy of each graph, late-loading code and fragmentation."""


class Blueprint(Protocol):
    """A description of a model that its loader can give before it reads any weights."""

    text_config: Any
    own_dtype: torch.dtype

    def specs(self, dtype: torch.dtype) -> list[Any]:
        """List what the model will ask of the kernels."""


def find_gpu(config: EngineConfig) -> torch.device | None:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if config.device == "cuda":
        raise InputError(f"device is cuda, but {why_no_gpu()}")
    return None


def checked_kernels(device: torch.device, dtype: torch.dtype, loader: Blueprint, ranks: Ranks) -> Kernels:
    """Return the Triton kernels, with slower code in place of each operation that fails its self-check on any rank."""
    try:
        from ....kernels.cuda.backend import CudaKernels
        from ....kernels.cuda.check import find_faults
        from ....kernels.cuda.fallback import FALLBACKS, fall_back

        kernels, config, fault = CudaKernels(device, dtype), loader.text_config, None
        own_faults = find_faults(kernels, config.hidden_size, config.vocab_size, loader.specs(dtype))
    except Exception as error:  # Such as no Triton.
        fault = f"{type(error).__name__}: {first_line(error)}"
    if fault := ranks.first_fault(fault):
        fallbacks.warning(
            f"the GPU kernels failed their self-check, so much slower plain torch runs instead ({fault}); "
            f"{remedy_for_kernels()}"
        )
        return Kernels(device, dtype)
    if faults := {case: cause for case in FALLBACKS if (cause := ranks.first_fault(own_faults.get(case)))}:
        for case in faults:
            fall_back(kernels, case)
        first_cause = next(iter(faults.values())).splitlines()[0]
        fallbacks.warning(
            f"the GPU kernels for {', '.join(faults)} failed their self-check, so slower code runs in their place"
            f"{'' if kernels.recordable else ', without CUDA graphs'} ({first_cause}); {remedy_for_kernels()}"
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        fallbacks.warning(
            f"Triton uses no tensor cores on the {torch.cuda.get_device_name(device)}, so only dense layers have them; "
            "for long prompts, experts or quantized weights, use an L4, an A10G or a later GPU"
        )
    return kernels


def spare_bytes(config: EngineConfig) -> int:
    """Return the GPU's free memory, minus the share that gpu_memory_utilization leaves to others."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(free - total * (1 - config.gpu_memory_utilization))


def cache_bytes(config: EngineConfig, largest_step: Callable[[], object], set_aside: int) -> int:
    """Return the GPU memory left for the KV cache, after the activations of `largest_step` and `set_aside` bytes.

    The only reserve is the share that gpu_memory_utilization leaves unused, raised to LEAST_UNUSED_BYTES.
    """
    activations = peak_bytes(largest_step)
    unused = int(torch.cuda.mem_get_info()[1] * (1 - config.gpu_memory_utilization))
    return spare_bytes(config) - activations - set_aside - max(LEAST_UNUSED_BYTES - unused, 0)


def peak_bytes(work: Callable[[], object]) -> int:
    """Run `work`, and return its peak GPU memory above what stays allocated afterwards."""
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
