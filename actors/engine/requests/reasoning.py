"""One sample's thinking: its text, and the budget that ends it."""

from .detokenizer import Detokenizer
from .request import EngineRequest


class ReasoningState:
    def __init__(self, request: EngineRequest, tokens: list[int], room: int, reserved: int) -> None:
        """The thinking starts after `tokens`, with `room` tokens left, of which the answer needs `reserved`."""
        self._text = Detokenizer(request.decode, tokens, skip_newlines=True)
        self.append = self._text.append
        budget = request.params.thinking_token_budget
        self.least_room = max(0 if budget is None else room - budget, reserved)
        """It is closed when no more tokens than this are left."""

    def text(self, *, final: bool) -> str:
        return self._text.read(final=final).rstrip("\n")
