"""Estimates how a model would run and how much memory it would need, from its config alone."""

from dataclasses import dataclass

import torch

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ..images.processor import ImageProcessor
from ..images.tower import Tower
from ..models.cache import LayerCache
from ..models.checkpoint import Checkpoint
from ..models.loader import Loader
from ..models.tensor_parallel import TensorParallel


@dataclass(frozen=True)
class MemoryEstimate:
    """A model's estimated memory per rank, in the checkpoint's dtype unless the config names another."""

    is_fused: bool
    dtype: str
    quantization: str | None
    """A description of the quantization for users, or None for dense weights."""
    weight_bytes: int
    caches: list[LayerCache]

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint) -> "MemoryEstimate":
        loader = Loader(config, checkpoint, TensorParallel(config.tensor_parallel_size))
        dtype = loader.own_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        if config.dtype == "auto" and dtype == torch.float32 and config.device == "cuda":
            dtype = torch.bfloat16
        kernels = Kernels(torch.device("meta"), dtype)
        if outline := loader.outline(kernels):
            caches = outline.caches
        else:
            layers = loader.guessed_attention()
            caches = [LayerCache.of_attention(layer, kernels, checkpoint.max_model_len) for layer in layers]
        images = ImageProcessor(config, checkpoint)
        tower = 0 if images.refusal else Tower(config, checkpoint, images).parameter_count
        size = loader.weight_bytes(dtype) + tower * dtype.itemsize
        quantization = str(loader.quantization) if loader.quantization.schemes else None
        return cls(outline is not None, str(dtype).removeprefix("torch."), quantization, size, caches)

    def sequence_bytes(self, length: int) -> int:
        return sum(cache.block_bytes * cache.kind.most_blocks(length, 1) for cache in self.caches)
