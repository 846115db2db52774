"""Rotary position embeddings (RoPE), and the scaling of queries by position."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..source import LayerSource


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    """Computes RoPE's cosines and sines from positions. The frequencies, with any scaling, come from transformers."""

    frequencies: Tensor
    scale: float
    axes: Tensor | None = None
    """With M-RoPE, the position axis of each frequency: time, an image's row or its column."""

    @classmethod
    def of(cls, source: LayerSource, layer_type: str | None = None) -> "RotaryEmbedding":
        """Return the rotary embedding for a layer type. Layers share it, so a step computes its angles once."""
        prefix = f"{layer_type}_" if hasattr(source.decoder.rotary_emb, f"{layer_type}_inv_freq") else ""
        if (cls, prefix) not in source.shared:
            module = type(source.decoder.rotary_emb)(source.config)
            frequencies = getattr(module, f"{prefix}inv_freq").to(source.kernels.device, torch.float32)
            axes = _axes(module).to(frequencies.device) if hasattr(module, "mrope_section") else None
            source.shared[cls, prefix] = cls(frequencies, getattr(module, f"{prefix}attention_scaling"), axes)
        rotary: RotaryEmbedding = source.shared[cls, prefix]
        return rotary

    def __call__(self, positions: Tensor) -> Tensor:
        """Return [tokens, 2, angles]: the cosines, then the sines."""
        angles = (positions[:, None] if positions.ndim == 1 else positions[:, self.axes]) * self.frequencies
        both = torch.stack([angles.cos(), angles.sin()], dim=1)
        return both if self.scale == 1 else both * self.scale


@dataclass(frozen=True)
class QueryScale:
    """Scales queries by their position, as Llama 4 and Ministral 3 do to sharpen attention in long texts."""

    strength: float
    period: int
    offset: int = 0

    def __call__(self, positions: Tensor) -> Tensor:
        return 1 + self.strength * ((positions + self.offset) // self.period).float().log1p()


def _axes(module: Any) -> Tensor:
    """Return the M-RoPE axis of each frequency, by passing numbered frequencies through transformers' module.

    Families differ in whether they assign the axes in blocks or interleaved.
    """
    count = len(module.inv_freq)
    picked = module.recomposition_frequencies(torch.arange(3 * count).view(3, count))
    return torch.zeros(count, dtype=torch.int64).scatter(0, picked % count, picked // count)


def halves_from_pairs(size: int, angles: int) -> Tensor:
    """Return the permutation of a head's values from interleaved RoPE pairs to the two halves that the kernels use.

    Queries and keys are both reordered, so their products stay as they are.
    """
    return torch.cat([torch.arange(0, 2 * angles, 2), torch.arange(1, 2 * angles, 2), torch.arange(2 * angles, size)])
