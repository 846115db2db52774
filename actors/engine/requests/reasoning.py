"""Tracks a sample's reasoning before its answer: markers such as <think>, the thinking text and its budget."""

from .detokenizer import Detokenizer
from .reasoning_parser import Phase, ReasoningParser
from .request import EngineRequest
from .structured_output import StructuredOutputState


class ReasoningState:
    """Follows one sample through its thinking to the start of its answer.

    In every method, `room` is how many more tokens the sample may generate.
    """

    def __init__(
        self, request: EngineRequest, parser: ReasoningParser, structured: StructuredOutputState | None
    ) -> None:
        self._request, self._parser, self._structured = request, parser, structured
        self.phase = Phase.UNDECIDED
        self._held: list[int] = []
        """The tokens of an incomplete marker, while the phase is UNDECIDED."""
        self._answer_start = b""
        """The bytes that followed a marker within its last token. They start the answer."""
        self._thought: bytearray | None = None
        self._longest_closing = max(map(len, parser.closings))
        # An answer prefix or a scored choice follows the model's usual line breaks. A mask applies right after the
        # closing marker.
        self._separates = bool(request.answer_prefix) or (structured is not None and structured.scored)
        self._closing = parser.separated_closing_tokens if self._separates else parser.closing_tokens
        self.reserved = 0
        """The tokens that `finish_within_max_tokens` reserves for closing the thinking and answering."""
        self.least_room = 0
        """The thinking is closed when no more than this many tokens are left."""

    @property
    def holds_text(self) -> bool:
        """Whether the incomplete marker written so far could also be the start of a plain answer."""
        return bool(self._held) and self._parser.markers.plain_text

    @property
    def owes_marker(self) -> bool:
        """Whether the answer cannot start yet: an opening marker is partly written, or a header must come first."""
        return bool(self._held or self._parser.header_tokens)

    def tokens_before_answer(self) -> int:
        markers = self._closing if self.phase is Phase.THINKING else self._parser.header_tokens
        return len(markers) + len(self._request.answer_prefix)

    def marker_tokens(self, room: int) -> list[int]:
        """Return the marker tokens that the mask allows next, while the phase is UNDECIDED.

        Thinking may open only if there is room to close it and answer.
        """
        assert self._structured is not None
        depth = len(self._held)
        spare = room + depth - len(self._closing) - len(self._request.answer_prefix) - self._structured.answer_length()
        paths = [self._parser.header_tokens, *(path for path in self._parser.opening_tokens if len(path) < spare)]
        return [path[depth] for path in paths if len(path) > depth and path[:depth] == self._held]

    def continues_marker(self, token: int, room: int) -> bool:
        if self._structured:
            return token in self.marker_tokens(room)
        if token in self._request.model_ends:
            return False
        text = self._parser.marker_text([*self._held, token])
        return any(marker.startswith(text) or text.startswith(marker) for marker in self._parser.starts)

    def open(self, room: int) -> None:
        self.phase = Phase.THINKING
        if self._thought is not None:  # One budget covers all of the sample's thinking blocks.
            self._thought += b"\n"
            return
        self._thought = bytearray()
        if self._structured and self._structured.must_close:
            self.reserved = len(self._closing) + len(self._request.answer_prefix) + self._structured.answer_length()
        budget = self._request.thinking_budget
        self.least_room = max(0 if budget is None else room - budget, self.reserved)

    def read(self, token: int, room: int) -> list[int] | None:
        """Consume a token of thinking or of a marker.

        Return None to append it as is, or the tokens to append instead.
        """
        if self.phase is Phase.THINKING:
            return self._think(token, self._parser.pieces[token])
        self._held.append(token)
        text, starts = self._parser.marker_text(self._held), self._parser.starts
        if self._structured:
            unfinished = bool(self.marker_tokens(room - 1))
        else:
            unfinished = any(marker.startswith(text) and marker != text for marker in starts)
        if unfinished:
            return None
        self._held = []
        marker = max(filter(text.startswith, starts), key=len)
        if starts[marker] is Phase.ANSWERING:
            self.phase, self._answer_start = Phase.ANSWERING, text[len(marker) :]
            return None
        self.open(room - 1)
        return self._think(token, text[len(marker) :])

    def close(self) -> list[int]:
        """Force the thinking to end. Return the closing tokens, without any that the model has just written."""
        assert self._thought is not None
        self.phase = Phase.ANSWERING
        for count in range(len(self._closing) - 1, 0, -1):
            if self._thought.endswith(written := self._parser.join(self._closing[:count])):
                del self._thought[-len(written) :]
                return self._closing[count:]
        return self._closing

    def free_answer(self, tokens: list[int]) -> Detokenizer:
        """Return a detokenizer for an unconstrained answer, which may have begun in the last of `tokens`."""
        context = tokens[: len(tokens) - len(self._held)]
        start = self._answer_start.decode(errors="ignore")
        answer = Detokenizer(self._request.decode, context, skip_newlines=self._thought is not None, start=start)
        for token in self._held:
            answer.append(token)
        self._held = []
        return answer

    def text(self, *, final: bool) -> str | None:
        """Return the thinking text, or None if there is none.

        Unless `final`, a tail that may be the start of the closing marker is left out.
        """
        if self._thought is None:
            return None
        thought = bytes(self._thought)
        if not final and self.phase is Phase.THINKING:
            starts = (closing[:end] for closing in self._parser.closings for end in range(len(closing)))
            thought = thought.removesuffix(max(filter(thought.endswith, starts), key=len))
        return self._parser.text_of(thought, self._request.decode, final=final).strip("\n")

    def _think(self, token: int, piece: bytes) -> list[int] | None:
        thought, parser = self._thought, self._parser
        assert thought is not None
        thought += piece
        closing = parser.any_closing.search(thought, max(0, len(thought) - len(piece) - self._longest_closing))
        if closing is None:
            return None
        beyond = bytes(thought[closing.end() :])
        del thought[closing.start() :]
        if self._structured is None and not self._separates:
            self.phase, self._answer_start = parser.after_closing, beyond
            return None
        self.phase, tokens = Phase.ANSWERING, [token]
        if beyond.strip():  # No mask checked that text, so replace the token by just its part of the closing marker.
            tokens, beyond = parser.spell_text(piece.removesuffix(beyond)), b""
        return tokens + parser.header_tokens + (parser.rest_of(parser.separator, beyond) if self._separates else [])
