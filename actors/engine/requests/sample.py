"""One sample of a request: its thinking, its answer, the tokens that are forced on it, and its end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....kernels.batch import NO_TOKEN
from ....kernels.noise import mix
from ....params.outputs import CompletionOutput, FinishReason, Logprob
from ....params.structured import ConstraintError
from ..scheduling.sequence import Sequence
from .detokenizer import Detokenizer, StopStrings
from .reasoning import Phase
from .request import EngineRequest

RETRY_TEMPERATURE = 1.0
"""For a greedy request, which would only repeat its invalid answer."""


class Sample(Sequence):
    """Call `start` once, then `take` with each sampled token, until it is no longer `active`."""

    def __init__(self, request: EngineRequest, index: int, attempt: int = 0) -> None:
        super().__init__(list(request.prompt), request.root)
        params = request.params
        self.request, self.index, self.attempt = request, index, attempt
        self.output: list[int] = []
        self.forced = 0
        self.phase = request.phase
        self.cursor = request.constraint.start() if request.constraint else None
        self.logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self.probabilities: dict[str, float] | None = None
        self.result: CompletionOutput | None = None

        self._noise_key = mix(mix(request.noise_key, index), attempt)
        temperature = params.temperature or (RETRY_TEMPERATURE if attempt else 0.0)
        self._distribution = max(params.top_k, 0), temperature, params.top_p, params.min_p
        self._must_close = request.constraint is not None and request.constraint.params.finish_within_max_tokens
        self._scored = request.constraint is not None and request.constraint.params.score_choices
        self._closed_early = False
        # Its processors may rule out a token that the constraint forces, so then none is appended unseen.
        self._may_force = not request.restrictions(of_text=True)
        self._stop_strings = StopStrings(list(params.stop)) if params.stop else None
        self._thinking: Detokenizer | None = None
        self._answer = self._new_answer(after_thinking=False)
        if self.phase is Phase.THINKING:
            self._start_thinking()

    @property
    def first_logit(self) -> int:
        return len(self.tokens) - 1

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self.request.max_tokens - len(self.output)

    @property
    def max_draft_tokens(self) -> int:
        return self.room - 1

    @property
    def constrained(self) -> bool:
        """Whether its next token needs a mask."""
        return self.cursor is not None and self.phase is not Phase.THINKING

    @property
    def awaits_scores(self) -> bool:
        return not self.active and self.result is None

    @property
    def ran_to_its_end(self) -> bool:
        """Whether it has finished, and neither a limit, a stop string nor a fault cut it off."""
        result = self.result
        stopped = result is not None and result.finish_reason == "stop" and not isinstance(result.stop_reason, str)
        return stopped or self._closed_early

    def sampling_row(self) -> tuple[int, int, float, float, float]:
        return mix(self._noise_key, len(self.output)), *self._distribution

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        assert self.cursor is not None
        self.cursor.fill_mask(mask)
        extra = list(self.request.ends) if self.cursor.can_end() else []
        if self.phase is Phase.UNDECIDED and self.request.markers and self.room > self._closing_length() + 2:
            extra.append(self.request.markers.opening)
        for token in extra:
            mask[token >> 5] |= 1 << (token & 31)

    def start(self) -> None:
        try:
            needed = self._closing_length() + (self._must_close and self.phase is Phase.THINKING)
            if needed > self.room:
                self.fail(f"the shortest valid answer has {needed} tokens, and max_tokens leaves {self.room}")
            self._fast_forward()
        except ConstraintError as error:
            self.fail(str(error))

    def take(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        if token == NO_TOKEN:
            self._take_nothing()
        elif self.phase is Phase.ANSWERING:
            self._take_answer(token, logprobs)
        else:
            self._take_thought(token, logprobs)
        self._fast_forward()

    def choose(self, spelling: list[int], probabilities: dict[str, float]) -> None:
        """Answer with the choice that scoring picked."""
        self.probabilities = probabilities
        self._force(spelling)
        self._end()

    def fail(self, error: str) -> None:
        self.active = False
        self.result = self._report(self._answer.read(final=True), finish_reason="error", error=error)

    def progress(self) -> CompletionOutput:
        """The sample so far. Its text only ever grows."""
        if self.result is not None:
            return self.result
        text = self._answer.read()
        if self._stop_strings and not self.request.params.include_stop_str_in_output:
            text = text[: max(0, len(text) - self._stop_strings.undecided)]
        return self._report(text)

    def _closing_length(self) -> int:
        return len(self.cursor.closing_tokens() or ()) if self.cursor and self._must_close else 0

    def _take_nothing(self) -> None:
        if self.constrained and self.cursor and self.cursor.can_end():
            self._end()  # Nothing keeps a complete answer from ending.
        else:
            causes = [*(["the constraint"] if self.constrained else []), *self.request.restrictions()]
            cause = f"{' and '.join(causes)} ruled out every token" if causes else "the model's logits are not numbers"
            self.fail(f"no token is left to choose after {len(self.output)} tokens: {cause}")

    def _take_thought(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        markers = self.request.markers
        assert markers is not None
        if self.phase is Phase.UNDECIDED and token != markers.opening:
            self.phase = Phase.ANSWERING
            if not self._scored:
                self._take_answer(token, logprobs)
        elif token in self.request.model_ends and self.cursor:
            self._stop_thinking(None)  # The model is done, and still owes its answer.
        elif token in self.request.model_ends and token in self.request.ends:
            self._end_on(token, logprobs)
        elif token == markers.closing:
            self._stop_thinking(logprobs, sampled=True)
        else:
            self._record(token, logprobs)
            if self._thinking is None:
                self._start_thinking()
            else:
                self._thinking.append(token)

    def _start_thinking(self) -> None:
        self.phase = Phase.THINKING
        self._thinking = Detokenizer(self.request.decode, self.tokens, skip_newlines=True)
        budget = self.request.params.thinking_token_budget
        self._thinking_room = 0 if budget is None else self.room - budget
        if self._must_close:
            self._thinking_room = max(self._thinking_room, self._closing_length() + 1)

    def _stop_thinking(self, logprobs: dict[int, Logprob] | None, *, sampled: bool = False) -> None:
        assert self.request.markers is not None
        self._record(self.request.markers.closing, logprobs)
        self.forced += not sampled
        self.phase = Phase.ANSWERING
        self._answer = self._new_answer(after_thinking=True)

    def _new_answer(self, after_thinking: bool) -> Detokenizer:
        if self.cursor:  # It must be the very text that the masks saw.
            return Detokenizer(self.request.vocabulary.decode, [])
        return Detokenizer(self.request.decode, self.tokens, skip_newlines=after_thinking)

    def _take_answer(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        # A stop token that the constraint needs as text cannot cut the answer short.
        if token in self.request.ends and (self.cursor is None or self.cursor.can_end()):
            self._end_on(token, logprobs)
        elif self._advance([token]):
            self._write(token, logprobs)

    def _fast_forward(self) -> None:
        """Append all that needs no logits. A forced tail thus ends the sample without another step."""
        while self.active:
            cursor = self.cursor if self.phase is Phase.ANSWERING else None
            if cursor and cursor.must_end():
                self._end()
            elif not self.room:
                self._finish("length")
            elif self.phase is Phase.THINKING and self.room <= self._thinking_room:
                self._closed_early = self._must_close and self.room <= self._closing_length() + 1
                self._stop_thinking(None)
            elif cursor and self._scored:
                self.active = False
            elif cursor and self._may_force and (tokens := cursor.forced_tokens()):
                if self._advance(tokens):
                    self._force(tokens)
            else:
                return

    def _advance(self, tokens: list[int]) -> bool:
        """Move the cursor past `tokens`, unless they leave too little room to close the answer: then close it."""
        if self.cursor is None:
            return True
        if self._must_close and not self.cursor.can_close_after(tokens, self.room - len(tokens)):
            closing = self.cursor.closing_tokens()
            if closing is not None:
                self._closed_early = True
                self._force(closing)
                self._end()
                return False
        self.cursor.advance(tokens)
        return True

    def _force(self, tokens: list[int]) -> None:
        for token in tokens:
            if self.result is None and not self.room:
                self._finish("length")
            if self.result is not None:
                return
            self.forced += 1
            self._write(token, None)

    def _write(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        self._record(token, logprobs)
        self._answer.append(token)
        if self._stop_strings:
            match = self._stop_strings.find(self._answer.read())
            if match and len(self.output) > self.request.params.min_tokens:
                self._finish("stop", match[1], cut=(match[0], match[0] + len(match[1])))

    def _record(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        self.tokens.append(token)
        self.output.append(token)
        if self.logprobs is not None:
            self.logprobs.append(logprobs or {token: Logprob(0.0, 1, self.request.decode_token(token))})

    def _end(self) -> None:
        """End a complete answer, with an end token if there is room for one."""
        if self.result is not None:
            return
        if self.room and self.request.model_ends:
            self._record(self.request.model_ends[0], None)
            self.forced += 1
        self._finish("stop")

    def _end_on(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        self._record(token, logprobs)
        length = len(self._answer.read(final=True))
        if self.request.params.include_stop_str_in_output:
            self._answer.append(token)
        reason = None if [token] == self.request.model_ends[:1] else token
        self._finish("stop", reason, cut=(length, len(self._answer.read(final=True))))

    def _finish(self, reason: FinishReason, stop: int | str | None = None, cut: tuple[int, int] | None = None) -> None:
        """`cut` is the span of the text that the stop string or token takes."""
        text = self._answer.read(final=True)
        answers = [text[:end] for end in cut] if cut else [text]
        shown = answers[-1] if self.request.params.include_stop_str_in_output else answers[0]
        verdict = self._verdict(answers, reason, stop)
        self.active = False
        self.result = self._report(
            shown, finish_reason="length" if self._closed_early else reason, stop_reason=stop, **verdict
        )

    def _verdict(self, answers: list[str], reason: FinishReason, stop: int | str | None) -> dict[str, Any]:
        """An answer may meet its constraint with its stop string or without it."""
        constraint = self.request.constraint
        if constraint is None:
            return {"valid": True}
        if self.phase is Phase.THINKING:
            return {"error": f"cut off at {len(self.output)} tokens while thinking; set thinking_token_budget"}
        if reason == "length" and answers[0].endswith("\ufffd") and self.cursor and not self.cursor.can_end():
            return {"error": f"cut off at {len(self.output)} tokens, inside a character"}
        for answer in dict.fromkeys(answers):
            if (error := constraint.error(answer)) is None:
                return {"valid": True, "parsed": constraint.parse(answer)}
        if isinstance(stop, str):
            error = f"cut off by the stop string {stop!r}: {error}"
        elif reason == "length":
            error = f"cut off at {len(self.output)} tokens: {error}"
            if constraint.unenforced:  # They may be why nothing made the model stop.
                error += f"; masks cannot enforce {', '.join(map(str, constraint.unenforced[:3]))}"
        return {"error": error}

    def _report(self, text: str, **verdict: Any) -> CompletionOutput:
        shown = self.request.params.detokenize
        output = CompletionOutput(self.index, text if shown else "", self.output[:], **verdict)
        output.probabilities = self.probabilities
        if self._thinking is not None and shown:
            output.reasoning = self._thinking.read(final=bool(verdict)).rstrip("\n")
        if self.logprobs is not None:
            output.logprobs = self.logprobs[:]
            pairs = zip(self.output, self.logprobs, strict=True)
            output.cumulative_logprob = sum((entries[token].logprob for token, entries in pairs), 0.0)
        return output
