"""Stop strings and stop tokens: where they end an answer, and what they leave of its text."""

from typing import NamedTuple

from .detokenizer import Detokenizer
from .request import EngineRequest


class Stop(NamedTuple):
    reason: int | str | None
    """The stop string or token; None for the tokenizer's own end token."""
    text_before: str
    text_through: str


class StopChecker:
    """Checks one sample's output for stop strings and stop tokens."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        self.strings = list(request.params.stop or ())
        self._searched = 0

    def match_string(self, text: str, generated: int) -> Stop | None:
        """Return the stop string that ends first in the new part of `text`, or None.

        Matches within `min_tokens` are ignored.
        """
        searched, self._searched = self._searched, len(text)
        starts = ((text.find(string, max(0, searched - len(string) + 1)), string) for string in self.strings)
        matches = [(start + len(string), start, string) for start, string in starts if start >= 0]
        if not matches or generated <= self._request.params.min_tokens:
            return None
        end, start, string = min(matches, key=lambda match: match[0])
        return Stop(string, text[:start], text[:end])

    def stop_on_token(self, token: int, answer: Detokenizer) -> Stop:
        before = answer.read(final=True)
        if self._request.params.include_stop_str_in_output:
            answer.append(token)
        return Stop(None if [token] == self._request.model_ends[:1] else token, before, answer.read(final=True))

    def final_text(self, stop: Stop) -> str:
        return stop.text_through if self._request.params.include_stop_str_in_output else stop.text_before

    def settled_text(self, text: str) -> str:
        """Return the part of `text` that is safe to stream, without a tail that may be the start of a stop string."""
        if not self.strings or self._request.params.include_stop_str_in_output:
            return text
        return text[: max(0, len(text) + 1 - max(map(len, self.strings)))]
