"""Tracks one sample's state in its constraint: its token mask, forced tokens, and closing within `max_tokens`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ...grammar.constraint import Constraint
from .request import EngineRequest


def allow(mask: NDArray[np.uint32], tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token >> 5] |= 1 << (token & 31)


class StructuredOutputState:
    def __init__(self, request: EngineRequest, constraint: Constraint) -> None:
        self.constraint = constraint
        self.cursor = constraint.start()
        self.must_close = constraint.params.finish_within_max_tokens
        self.scored = constraint.params.score_choices
        self.may_force = not request.restrictions(of_text=True)
        """Whether forced tokens may be appended without sampling. False if the request's settings could ban one."""
        self._request = request

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        self.cursor.fill_mask(mask)
        if self.cursor.can_end():
            allow(mask, self._request.ends)

    def closing_length(self) -> int:
        """Return how many tokens `finish_within_max_tokens` reserves for completing the answer."""
        return len(self.cursor.closing_tokens() or ()) if self.must_close else 0

    def answer_length(self) -> int:
        """Return how many tokens to reserve for an answer that has not started. Scoring may pick the longest choice."""
        if not (self.must_close and self.scored):
            return self.closing_length()
        spell = self._request.vocabulary.spell
        return max(len(spell(label.text.encode()) or ()) for label in self.constraint.labels.values())

    def advance(self, tokens: list[int], room: int) -> list[int] | None:
        """Advance the constraint past `tokens` and return None.

        If that would leave too little `room` to complete the answer, return the closing tokens instead, without
        advancing.
        """
        if self.must_close and not self.cursor.can_close_after(tokens, room - len(tokens)):
            closing = self.cursor.closing_tokens()
            if closing is not None:
                return closing
        self.cursor.advance(tokens)
        return None
