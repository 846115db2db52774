"""Starting on a GPU: kernels that have proved themselves on it, and the memory that it has to spare."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ....kernels.reference import Attention, Kernels
from ....params.config import EngineConfig
from ....params.errors import first_line
from ..models.checkpoint import FAMILY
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


def checked_kernels(device: torch.device, dtype: torch.dtype, text_config: Any, ranks: Ranks) -> Kernels:
    """The Triton kernels if they match the reference on this device, or else the reference."""
    try:
        kernels, fault = _check_tuned(device, dtype, text_config, ranks), None
    except Exception as error:  # No Triton, no C compiler for its launcher, a GPU that it does not know, and so on.
        fault = f"{type(error).__name__}: {first_line(error)}"
    if fault := ranks.first_fault(fault):
        logger.warning(f"the GPU kernels failed their self-check, so much slower plain torch runs instead ({fault})")
        return Kernels(device, dtype)
    return kernels


def _check_tuned(device: torch.device, dtype: torch.dtype, config: Any, ranks: Ranks) -> Kernels:
    from ....kernels.cuda.backend import CudaKernels
    from ....kernels.cuda.check import TOLERANCES, Shapes, cases, error_of

    if getattr(config, "is_heterogeneous", False):  # Its layers differ. The probe after loading sees the others.
        config = config.per_layer_config[0]
    heads = config.num_attention_heads
    kv_heads = len(ranks.share(getattr(config, "num_key_value_heads", None) or heads))
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    window, softcap = getattr(config, "sliding_window", None), getattr(config, "attn_logit_softcapping", None)
    layer = Attention(max(1, heads // ranks.size // kv_heads) * kv_heads, kv_heads, size, size**-0.5, window, softcap)
    shapes = Shapes(layer, config.hidden_size, config.vocab_size)
    if config.model_type in FAMILY and hasattr(config, "num_experts_per_tok"):
        experts = len(ranks.share(config.num_experts))
        shapes = replace(shapes, experts=experts, experts_per_token=config.num_experts_per_tok)
    kernels = CudaKernels(device, dtype)
    for case in cases(shapes):
        if not (error := error_of(case, kernels, shapes)) <= TOLERANCES[dtype]:
            raise ArithmeticError(f"{case.__name__} is off by {error:.2g}")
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
