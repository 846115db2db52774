"""Starting on a GPU: kernels that have proved themselves on it, and the memory that it has to spare."""

import logging
from collections.abc import Callable

import torch

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import first_line
from ..models.loader import Loader
from .ranks import Ranks

logger = logging.getLogger("rayform")

RESERVE_BYTES = 2**30
"""For what a rehearsed step does not show: graphs, masks, the parts of split attention, and fragmentation."""


def find_gpu(config: EngineConfig) -> torch.device | None:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if config.device == "cuda":
        raise ValueError("device is cuda, but torch finds no GPU on this worker")
    return None


def checked_kernels(device: torch.device, dtype: torch.dtype, loader: Loader, ranks: Ranks) -> Kernels:
    """The Triton kernels if they match the reference on this device, or else the reference."""
    try:
        kernels, fault = _check_tuned(device, dtype, loader), None
    except Exception as error:  # No Triton, no C compiler for its launcher, a GPU that it does not know, and so on.
        fault = f"{type(error).__name__}: {first_line(error)}"
    if fault := ranks.first_fault(fault):
        logger.warning(f"the GPU kernels failed their self-check, so much slower plain torch runs instead ({fault})")
        return Kernels(device, dtype)
    return kernels


def _check_tuned(device: torch.device, dtype: torch.dtype, loader: Loader) -> Kernels:
    from ....kernels.cuda.backend import CudaKernels
    from ....kernels.cuda.check import first_fault

    kernels, config = CudaKernels(device, dtype), loader.text_config
    if fault := first_fault(kernels, config.hidden_size, config.vocab_size, loader.specs(dtype)):
        raise ArithmeticError(fault)
    return kernels


def spare_bytes(config: EngineConfig) -> int:
    """What is free, less the share of the GPU that gpu_memory_utilization leaves to others."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(free - total * (1 - config.gpu_memory_utilization))


def cache_bytes(config: EngineConfig, largest_step: Callable[[], None]) -> int:
    """What is left for the KV cache beside the weights and the activations of the largest step."""
    torch.cuda.reset_peak_memory_stats()
    largest_step()
    activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return spare_bytes(config) - activations - RESERVE_BYTES
