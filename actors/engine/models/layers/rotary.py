"""What a token's position does to its queries and keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..source import Source


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    """transformers works out the frequencies, however they are scaled."""

    frequencies: Tensor
    scale: float
    axes: Tensor | None = None
    """With M-RoPE, whether each frequency turns with time, with an image's rows or with its columns."""

    @classmethod
    def of(cls, source: Source, layer_type: str | None = None) -> "RotaryEmbedding":
        """The layers that have the same one share it, so that a step computes its angles once."""
        prefix = f"{layer_type}_" if hasattr(source.decoder.rotary_emb, f"{layer_type}_inv_freq") else ""
        if (cls, prefix) not in source.shared:
            module = type(source.decoder.rotary_emb)(source.config)
            frequencies = getattr(module, f"{prefix}inv_freq").to(source.kernels.device, torch.float32)
            axes = _axes(module).to(frequencies.device) if hasattr(module, "mrope_section") else None
            source.shared[cls, prefix] = cls(frequencies, getattr(module, f"{prefix}attention_scaling"), axes)
        rotary: RotaryEmbedding = source.shared[cls, prefix]
        return rotary

    def __call__(self, positions: Tensor) -> Tensor:
        """[tokens, 2, angles]: the cosines, then the sines."""
        angles = (positions[:, None] if positions.ndim == 1 else positions[:, self.axes]) * self.frequencies
        both = torch.stack([angles.cos(), angles.sin()], dim=1)
        return both if self.scale == 1 else both * self.scale


@dataclass(frozen=True)
class QueryScale:
    """Llama 4 and Ministral 3 sharpen the attention of far positions."""

    strength: float
    period: int
    offset: int = 0

    def __call__(self, positions: Tensor) -> Tensor:
        return 1 + self.strength * ((positions + self.offset) // self.period).float().log1p()


def _axes(module: Any) -> Tensor:
    """Families deal the frequencies out in runs or in turns, so numbered ones are sent through the module."""
    count = len(module.inv_freq)
    picked = module.recomposition_frequencies(torch.arange(3 * count).view(3, count))
    return torch.zeros(count, dtype=torch.int64).scatter(0, picked % count, picked // count)


def halves_from_pairs(size: int, angles: int) -> Tensor:
    """An order of a head's values in which those that a family turns as neighbours stand as the kernels' two halves.

    Queries and keys are both reordered, so their products stay as they are.
    """
    return torch.cat([torch.arange(0, 2 * angles, 2), torch.arange(1, 2 * angles, 2), torch.arange(2 * angles, size)])
