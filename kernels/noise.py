"""Hash-based sampling randomness, which every backend shares and which batching, routing and retries cannot change."""

import torch
from torch import Tensor

_WORD = 2**32 - 1
_DOUBLE_WORD = 2**64 - 1
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
"""The constants of MurmurHash3's finalizer."""


def mix(key: int, value: int) -> int:
    """Derive a new 64-bit random key from `key` and `value`, with SplitMix64's finalizer."""
    bits = (key + (value + 1) * 0x9E3779B97F4A7C15) & _DOUBLE_WORD
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _DOUBLE_WORD
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _DOUBLE_WORD
    return bits ^ bits >> 31


def waiting_times(keys: Tensor, vocab_size: int) -> Tensor:
    """Return a deterministic Exp(1) random number for each key and token, as [keys, vocab_size].

    Taking the token with the largest probability / time samples from the distribution (the exponential race).
    """
    tokens = torch.arange(vocab_size, device=keys.device)
    low, high = keys[:, None] & _WORD, keys[:, None] >> 32 & _WORD
    bits = _scramble(_scramble(tokens ^ low) ^ high)
    # Small times win, so they get the precision: float32 is dense near 0, and 31 bits reach down to 2e-10.
    uniform = ((bits >> 1).float() + 0.5) * 2.0**-31
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))


def _scramble(bits: Tensor) -> Tensor:
    bits = ((bits ^ bits >> 16) * MULTIPLIERS[0]) & _WORD
    bits = ((bits ^ bits >> 13) * MULTIPLIERS[1]) & _WORD
    return bits ^ bits >> 16
