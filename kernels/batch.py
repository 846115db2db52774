"""The per-step inputs of the kernels: token positions, block tables, state slots, masks and sampling settings."""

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
"""The record type of the sampling settings for one row of logits. A top_k of 0 keeps all tokens."""

NO_TOKEN = -1
"""The sampler's result for a row in which every token is masked."""
NOT_A_NUMBER = -2
"""The sampler's result for a row whose logits include a NaN."""


NO_BLOCK = -1
"""A block table entry for a block that has slid out of the attention window."""

NO_STATE = -1


@dataclass(slots=True)
class Batch:
    """One step's new tokens from several sequences, packed end to end, with the block tables of one KV cache."""

    positions: Integers
    """Each token's position in its own sequence. Within a sequence the positions ascend, but may have gaps."""
    starts: Integers
    """Sequence i has the tokens from starts[i] up to starts[i + 1]."""
    block_tables: NDArray[np.int32]
    """Row i lists the cache blocks of sequence i. A block that no token in this batch attends to may be NO_BLOCK."""
    last_visible: Integers | None = None
    """The last position that each token attends to in bidirectional layers, within this step. None means causal."""

    @classmethod
    def of_texts(cls, lengths: Integers, window: int | None = None) -> "Batch":
        """Build an encoder's batch of whole sequences, each with its own blocks. `window` applies in both
        directions.
        """
        starts, blocks = np.append(0, lengths.cumsum()), -(-lengths // BLOCK_SIZE)
        tables = np.full((len(lengths), blocks.max()), NO_BLOCK, np.int32)
        tables[np.arange(blocks.max()) < blocks[:, None]] = np.arange(blocks.sum())
        positions, lasts = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths), np.repeat(lengths - 1, lengths)
        return cls(positions, starts, tables, np.minimum(lasts, positions + window - 1) if window else lasts)

    def sequence_of_tokens(self) -> Integers:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def slots(self) -> Integers:
        """Return each token's slot in the KV cache, as block * BLOCK_SIZE + offset."""
        blocks = self.block_tables[self.sequence_of_tokens(), self.positions // BLOCK_SIZE]
        return blocks.astype(np.int64) * BLOCK_SIZE + self.positions % BLOCK_SIZE


@dataclass(slots=True)
class StateBatch:
    """One step's tokens as recurrent layers see them: which state slots to read and write.

    A slot that one sequence writes is neither read nor written by any other.
    """

    starts: Integers
    sources: Integers
    """For each sequence, the slot that holds its state before its first token, or NO_STATE for zeros."""
    targets: Integers
    """For each token, the slot that stores the state after it, or NO_STATE. A sequence may end in its source slot."""


def mask_words(vocab_size: int) -> int:
    return (vocab_size + 31) // 32
