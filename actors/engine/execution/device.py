"""Chooses the kernels, the dtype and the step size for a device."""

import torch

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import InputError
from . import gpu
from .ranks import Ranks

STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
"""The default of `max_num_batched_tokens`."""
LARGE_GPU_STEP_TOKENS = 16384
LARGE_GPU_BYTES = 70 * 2**30


def choose_kernels(config: EngineConfig, loader: gpu.Blueprint, ranks: Ranks) -> Kernels:
    dtype = loader.own_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if device := gpu.find_gpu(config):
        if config.dtype == "auto" and dtype != torch.float16:  # float32 has no tensor cores, and gpt-oss names no type.
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        return gpu.checked_kernels(device, dtype, loader, ranks)

    from ....kernels.cpu.backend import CpuKernels
    from ....kernels.cpu.jit import HAS_BFLOAT16, HAS_MATRIX_UNIT
    from ....kernels.cpu.matrix_unit import MatrixUnitKernels

    threads = max(1, (config.cpus_per_replica or torch.get_num_threads()) // config.tensor_parallel_size)
    torch.set_num_threads(threads)
    if config.dtype == "auto" and not (dtype == torch.bfloat16 and HAS_BFLOAT16):
        dtype = torch.float32
    if dtype == torch.bfloat16 and HAS_MATRIX_UNIT:
        return MatrixUnitKernels(threads)
    if dtype == torch.float16:
        return Kernels(torch.device("cpu"), dtype)
    return CpuKernels(dtype, threads, has_narrow_cache=config.quantization is not None)


def default_step_tokens(device: torch.device) -> int:
    """Return the default of `max_num_batched_tokens`. As in vLLM, an H100 gets more, and an A100 of 80 GB does not."""
    if device.type == "cuda":
        facts = torch.cuda.get_device_properties(device)
        if facts.major >= 9 and facts.total_memory >= LARGE_GPU_BYTES:
            return LARGE_GPU_STEP_TOKENS
    return STEP_TOKENS[device.type]


def step_tokens(config: EngineConfig, kernels: Kernels, max_model_len: int) -> int:
    """Return the most tokens that one step computes."""
    default = default_step_tokens(kernels.device)
    if config.enable_chunked_prefill:
        return config.max_num_batched_tokens or default
    if (config.max_num_batched_tokens or max_model_len) < max_model_len:
        raise InputError(
            f"without chunked prefill, max_num_batched_tokens ({config.max_num_batched_tokens}) "
            f"must be at least max_model_len ({max_model_len})"
        )
    return config.max_num_batched_tokens or max(default, max_model_len)
