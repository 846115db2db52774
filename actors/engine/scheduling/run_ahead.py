"""Asynchronous scheduling: schedules a sequence before the host has read its last token, to keep the GPU busy.

The token is copied into the next step on the device. The host reads it during that step's forward pass, in time to mask
the logits. If forced text follows the token, its logits go unused and the text joins the step after.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from .scheduler import Chunk, Scheduler
from .sequence import Sequence

PLACEHOLDER = 0


class RunAhead:
    """Appends a placeholder token to each sequence that is still being sampled, so that it can be scheduled again.

    `rows` maps each sequence to its row of logits in the step in flight.
    """

    def __init__(self, scheduler: Scheduler, rows: Mapping[Any, int]) -> None:
        self._scheduler = scheduler
        self.rows: dict[Sequence, int] = {
            each: row for each, row in rows.items() if each.active and each.max_draft_tokens > 0
        }
        for sequence in self.rows:
            sequence.tokens.append(PLACEHOLDER)

    def remove_placeholders(self) -> None:
        """Remove the placeholder tokens from the sequences. Call this once the next step is packed."""
        for sequence in self.rows:
            sequence.tokens.pop()

    def places(self, chunks: list[Chunk]) -> dict[int, int]:
        """Map each placeholder's index among the step's tokens to the row in which its real token is sampled."""
        starts = accumulate((count for _, count in chunks), initial=0)
        return {start: self.rows[each] for (each, _), start in zip(chunks, starts, strict=False) if each in self.rows}

    def confirm(self, chunks: list[Chunk], drawn: list[int]) -> list[Chunk]:
        """Return the chunks whose sequence kept the token that was sampled for it.

        Call this after the tokens are delivered. Closing an answer within `max_tokens` may have dropped one.
        """
        held = []
        for sequence, count in chunks:
            row, place = self.rows.get(sequence), sequence.computed
            if row is None or sequence.tokens[place : place + 1] == [drawn[row]]:
                held.append((sequence, count))
            elif self._scheduler.cache.has_states:
                self._restart(sequence)
        return held

    def _restart(self, sequence: Sequence) -> None:
        """Requeue a sequence that computed a dropped token, which its recurrent state cannot undo."""
        sequence.allocation.source = None
        self._scheduler.running.remove(sequence)
        self._scheduler.cache.release(sequence)
        self._scheduler.add([sequence], urgent=True)


def is_nearly_full(scheduler: Scheduler, chunks: list[Chunk]) -> bool:
    """Return whether the chunks fill at least 3/4 of a step's limit of sequences or tokens.

    Every step reads all the weights, so a smaller step should also take the sequences that are in flight.
    """
    tokens = sum(count for _, count in chunks)
    return 4 * len(chunks) >= 3 * scheduler.max_sequences or 4 * tokens >= 3 * scheduler.max_tokens
