"""The interface through which the engine follows one answer through its constraint.

It plays the role of xgrammar's `GrammarMatcher` and llguidance's `LLMatcher`, and both tiers implement it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Cursor(ABC):
    """Tracks an answer's position in its constraint, and tells which tokens may come next.

    It handles text tokens only. The engine allows the end-of-sequence tokens wherever `can_end` is true.
    """

    @abstractmethod
    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        """Overwrite `mask` with the allowed tokens, under any tokenization: token t is bit t % 32 of word t // 32."""

    @abstractmethod
    def advance(self, tokens: Sequence[int]) -> None:
        """Consume `tokens`. A ConstraintError here or in `fill_mask` fails only this request."""

    @abstractmethod
    def can_end(self) -> bool:
        """Tell whether the text so far is a complete answer."""

    @abstractmethod
    def must_end(self) -> bool:
        """Tell whether the answer is complete and no token can follow."""

    @abstractmethod
    def forced_tokens(self) -> list[int]:
        """Return the tokens of the text that must come next, for jump-forward decoding.

        Trailing tokens are left out if the model could write their text as part of a longer token.
        """

    @abstractmethod
    def closing_tokens(self) -> list[int] | None:
        """Return the tokens of a shortest valid ending, or None if none is known. For `finish_within_max_tokens`."""

    @abstractmethod
    def can_close_after(self, tokens: Sequence[int], budget: int) -> bool:
        """Tell whether, after `tokens`, `closing_tokens` would be None or fit in `budget`. The cursor does not move."""
