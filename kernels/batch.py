"""What the kernels are told about one step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 64
"""Tokens in one block of the KV cache."""

Integers = NDArray[np.int64]
Masks = NDArray[np.uint32]
"""A row of bits for each row of logits: token t is allowed if bit t % 32 of word t // 32 is set."""

SAMPLING_ROW = np.dtype(
    [
        ("noise_key", np.uint64),
        ("top_k", np.int64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
    ],
    align=True,
)
"""How to draw from one row of logits. A top_k of 0 keeps all tokens."""

NO_TOKEN = -1
"""The draw from a row in which every token is ruled out."""
NOT_A_NUMBER = -2
"""The draw from a row that holds a NaN."""


NO_BLOCK = -1
"""In a block table, a block that a window has passed."""

NO_STATE = -1


@dataclass(slots=True)
class Batch:
    """The new tokens of several sequences, packed end to end, as the attention layers of one block table see them."""

    positions: Integers
    """Each token's position in its own sequence. Those of one sequence ascend, and may have gaps."""
    starts: Integers
    """Sequence i has the tokens from starts[i] up to starts[i + 1]."""
    block_tables: NDArray[np.int32]
    """Row i lists the cache blocks of sequence i. Those that none of its tokens here can see may be NO_BLOCK."""
    last_visible: Integers | None = None
    """For bidirectional layers, the last position that each token sees, which is in this step. None is its own."""

    @classmethod
    def of_texts(cls, lengths: Integers, window: int | None = None) -> "Batch":
        """Lay out whole sequences, each in blocks of its own. A token sees forward as far as `window` sees back."""
        starts, blocks = np.append(0, lengths.cumsum()), -(-lengths // BLOCK_SIZE)
        tables = np.full((len(lengths), blocks.max()), NO_BLOCK, np.int32)
        tables[np.arange(blocks.max()) < blocks[:, None]] = np.arange(blocks.sum())
        positions, lasts = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths), np.repeat(lengths - 1, lengths)
        return cls(positions, starts, tables, np.minimum(lasts, positions + window - 1) if window else lasts)

    def sequence_of_tokens(self) -> Integers:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def slots(self) -> Integers:
        """Where each token's key and value go, as block * BLOCK_SIZE + offset."""
        blocks = self.block_tables[self.sequence_of_tokens(), self.positions // BLOCK_SIZE]
        return blocks.astype(np.int64) * BLOCK_SIZE + self.positions % BLOCK_SIZE


@dataclass(slots=True)
class StateBatch:
    """The same tokens, as recurrent layers see them. A slot that one sequence writes, no other reads or writes."""

    starts: Integers
    sources: Integers
    """For each sequence, the slot that holds its state before its first token, or NO_STATE for zeros."""
    targets: Integers
    """For each token, the slot that gets the state after it, or NO_STATE. A sequence's last may be its source."""


def mask_words(vocab_size: int) -> int:
    return (vocab_size + 31) // 32
