"""The markers around a reasoning model's thinking, in one tokenizer's tokens."""

from enum import Enum, auto
from typing import Any

OPENING, CLOSING = "<think>", "</think>"


class Phase(Enum):
    UNDECIDED = auto()
    """The first token either opens the thinking or starts the answer."""
    THINKING = auto()
    ANSWERING = auto()


class ReasoningParser:
    """Qwen3 and DeepSeek-R1 use the same two tokens, and differ only in what their templates do with them."""

    def __init__(self, tokenizer: Any, parser: str) -> None:
        opening, closing = (tokenizer.backend_tokenizer.token_to_id(marker) for marker in (OPENING, CLOSING))
        if opening is None or closing is None:
            raise ValueError(f"reasoning_parser={parser!r} needs a tokenizer with the tokens {OPENING} and {CLOSING}")
        self.opening: int = opening
        self.closing: int = closing
        added = tokenizer.added_tokens_decoder.items()
        self._turn_boundaries = {token for token, entry in added if entry.content.startswith("<") or entry.special}

    def phase_after(self, prompt: list[int]) -> Phase:
        """Only the prompt's last turn counts, since earlier ones may have thinking of their own."""
        for token in reversed(prompt):
            if token == self.opening:
                return Phase.THINKING
            if token == self.closing:
                return Phase.ANSWERING
            if token in self._turn_boundaries:
                break
        return Phase.UNDECIDED
