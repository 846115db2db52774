"""Scheduling a sequence before the host has seen its last token, so that a GPU never waits for the host.

The token is copied into the next step on the device. The host reads it during that step's forward pass, in time to
mask the logits. If forced text follows the token, its logits go unused and the text joins the step after.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from .scheduler import Chunk, Scheduler
from .sequence import Sequence

PLACEHOLDER = 0


class RunAhead:
    """`rows` has the row in which each sequence draws in the step in flight."""

    def __init__(self, scheduler: Scheduler, rows: Mapping[Any, int]) -> None:
        self._scheduler = scheduler
        self.rows: dict[Sequence, int] = {
            each: row for each, row in rows.items() if each.active and each.max_draft_tokens > 0
        }
        for sequence in self.rows:
            sequence.tokens.append(PLACEHOLDER)

    def remove_placeholders(self) -> None:
        """Once the next step is packed."""
        for sequence in self.rows:
            sequence.tokens.pop()

    def places(self, chunks: list[Chunk]) -> dict[int, int]:
        """For each placeholder among the tokens of a step, the row that its token is drawn in."""
        starts = accumulate((count for _, count in chunks), initial=0)
        return {start: self.rows[each] for (each, _), start in zip(chunks, starts, strict=False) if each in self.rows}

    def confirm(self, chunks: list[Chunk], drawn: list[int]) -> list[Chunk]:
        """Once the sequences have their tokens: the chunks that hold. Closing an answer in time may drop a token."""
        held = []
        for sequence, count in chunks:
            row, place = self.rows.get(sequence), sequence.computed
            if row is None or sequence.tokens[place : place + 1] == [drawn[row]]:
                held.append((sequence, count))
            elif self._scheduler.cache.has_states:
                self._restart(sequence)
        return held

    def _restart(self, sequence: Sequence) -> None:
        """A key and a value are simply written again, but a recurrent state cannot forget a token."""
        sequence.allocation.source = None
        self._scheduler.running.remove(sequence)
        self._scheduler.cache.release(sequence)
        self._scheduler.add([sequence], urgent=True)


def is_nearly_full(scheduler: Scheduler, chunks: list[Chunk]) -> bool:
    """Every step reads all the weights, so a smaller one had better take in the sequences that are in flight."""
    tokens = sum(count for _, count in chunks)
    return 4 * len(chunks) >= 3 * scheduler.max_sequences or 4 * tokens >= 3 * scheduler.max_tokens
