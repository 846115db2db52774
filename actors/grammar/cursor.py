"""Where one answer stands in its constraint. This is all that the engine knows of a grammar.

It has the part of xgrammar's `GrammarMatcher` and llguidance's `LLMatcher`, for either tier.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Cursor(ABC):
    """It deals in tokens of text only: the engine adds the end tokens, where `can_end` lets it."""

    @abstractmethod
    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        """Overwrite `mask` with the allowed tokens in every spelling: token t is bit t % 32 of word t // 32."""

    @abstractmethod
    def advance(self, tokens: Sequence[int]) -> None:
        """Move past allowed tokens. A ConstraintError here or in `fill_mask` fails this request alone."""

    @abstractmethod
    def can_end(self) -> bool:
        """Whether the text so far is a complete answer."""

    @abstractmethod
    def must_end(self) -> bool:
        """Whether it is complete and nothing can follow."""

    @abstractmethod
    def forced_tokens(self) -> list[int]:
        """The text that must come next, spelled as the tokenizer would, less a tail that a longer token could span."""

    @abstractmethod
    def closing_tokens(self) -> list[int] | None:
        """A shortest way to complete the answer, or None if none is known. For `finish_within_max_tokens` only."""

    @abstractmethod
    def can_close_after(self, tokens: Sequence[int], budget: int) -> bool:
        """Whether, after `tokens`, `closing_tokens` would be None or at most `budget` long. It does not move."""
