"""One sampled answer to a request: applies its constraint, reasoning and stop rules to each token."""

import numpy as np
from numpy.typing import NDArray

from ....kernels.batch import NO_TOKEN, NOT_A_NUMBER
from ....kernels.noise import mix
from ....params.outputs import CompletionOutput, FinishReason, Logprob
from ....params.structured import ConstraintError
from ..scheduling.sequence import Sequence
from .detokenizer import CONTEXT_TOKENS, Detokenizer
from .reasoning import ReasoningState
from .reasoning_parser import Phase
from .request import EngineRequest
from .retries import attempt_seed, attempt_temperature
from .stop_checker import Stop, StopChecker
from .structured_output import StructuredOutputState, allow
from .validation import validate

Logprobs = dict[int, Logprob]


class Sample(Sequence):
    """One of a request's `n` answers while it is being generated.

    Call `start` once, then `take` with each sampled token, until the sample is no longer `active`.
    """

    def __init__(self, request: EngineRequest, index: int, attempt: int = 0) -> None:
        super().__init__(request.keyed_prompt(), request.root, request.images, request.adapter)
        params = request.params
        self.request, self.index, self.attempt = request, index, attempt
        self.output: list[int] = []
        self.forced = 0
        self.closed_early = False
        """Whether `finish_within_max_tokens` has cut the thinking or the answer short."""
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.probabilities: dict[str, float] | None = None
        self.result: CompletionOutput | None = None

        self._seed = attempt_seed(request, index, attempt)
        self._distribution = max(params.top_k, 0), attempt_temperature(request, attempt), params.top_p, params.min_p
        self.structured = StructuredOutputState(request, request.constraint) if request.constraint else None
        self._stop_checker = StopChecker(request)
        self.phase = request.phase
        self._reasoning: ReasoningState | None = None
        if request.reasoning_parser and self.phase is not Phase.ANSWERING:
            self._reasoning = ReasoningState(request, request.reasoning_parser, self.structured)
            if self.phase is Phase.THINKING:
                self._reasoning.open(self.room)
        self._answer = self._new_answer()

    @property
    def first_logit(self) -> int:
        return len(self.tokens) - 1

    @property
    def last_tokens(self) -> list[int]:
        """The last few token ids, as context for detokenizing. `tokens` has hashes in place of image tokens."""
        return (self.request.prompt[-CONTEXT_TOKENS:] + self.output[-CONTEXT_TOKENS:])[-CONTEXT_TOKENS:]

    @property
    def room(self) -> int:
        """How many more tokens the sample may generate."""
        return self.request.max_tokens - len(self.output)

    @property
    def max_draft_tokens(self) -> int:
        return self.room - 1

    @property
    def constrained(self) -> bool:
        """Whether the next token needs a constraint's mask."""
        return self.structured is not None and self.phase is not Phase.THINKING

    @property
    def complete(self) -> bool:
        """Whether the sample has a constraint that allows the answer to end here."""
        return self.structured is not None and self.phase is not Phase.THINKING and self.structured.cursor.can_end()

    @property
    def awaits_scores(self) -> bool:
        return not self.active and self.result is None

    def sampling_row(self) -> tuple[int, int, float, float, float]:
        return mix(self._seed, len(self.output)), *self._distribution

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        assert self.structured is not None
        reasoning = self._reasoning if self.phase is Phase.UNDECIDED else None
        if reasoning and reasoning.owes_marker:
            mask.fill(0)
        else:
            self.structured.fill_mask(mask)
        if reasoning:
            allow(mask, reasoning.marker_tokens(self.room))

    def start(self) -> None:
        try:
            if self.structured and self.structured.scored:
                self._force_markers(self.request.separator)
            if self.structured and self.structured.must_close:
                needed = self.structured.closing_length()
                needed += self._reasoning.tokens_before_answer() if self._reasoning else 0
                if needed > self.room:
                    self.fail(f"the shortest valid answer has {needed} tokens, and max_tokens leaves {self.room}")
            self._fast_forward()
        except ConstraintError as error:
            self.fail(str(error))

    def take(self, token: int, logprobs: Logprobs | None) -> None:
        if token == NO_TOKEN:
            self._take_nothing()
        elif token == NOT_A_NUMBER:
            self.fail(f"the model's logits are not numbers after {len(self.output)} tokens")
        elif self.phase is Phase.ANSWERING:
            self._take_answer(token, logprobs)
        else:
            self._take_thought(token, logprobs)
        self._fast_forward()

    def choose(self, spelling: list[int], probabilities: dict[str, float]) -> None:
        """Finish the sample with the choice that scoring picked, whose tokens are `spelling`."""
        self.probabilities = probabilities
        self._force(spelling)
        self._end()

    def fail(self, error: str) -> None:
        self.active = False
        self.result = self._report(self._answer.read(final=True), "error")
        self.result.error = error

    def progress(self) -> CompletionOutput:
        """Return the sample's output so far. Later calls only add to its text."""
        return self.result or self._report(self._stop_checker.settled_text(self._answer.read()))

    def _take_nothing(self) -> None:
        if self.complete:
            self._end()  # Nothing keeps a complete answer from ending.
        else:
            causes = [*(["the constraint"] if self.constrained else []), *self.request.restrictions()]
            cause = f"{' and '.join(causes) or 'the model'} ruled out every token"
            self.fail(f"no token is left to choose after {len(self.output)} tokens: {cause}")

    def _take_thought(self, token: int, logprobs: Logprobs | None) -> None:
        reasoning = self._reasoning
        assert reasoning is not None
        if self.phase is Phase.UNDECIDED and not reasoning.continues_marker(token, self.room):
            self._start_answer()
            if not (self.request.answer_prefix or (self.structured and self.structured.scored)):
                self._take_answer(token, logprobs)
        elif token in self.request.model_ends and self.structured:
            self._close_thinking(reasoning)  # The model is done, and still owes its answer.
        elif token in self.request.model_ends and token in self.request.ends:
            self._end_on(token, logprobs)
        else:
            tokens = reasoning.read(token, self.room)
            if tokens is None:
                self._record(token, logprobs)
            else:
                self._record(tokens[0], logprobs if tokens[0] == token else None)
                if not self._force_markers(tokens[1:]):
                    return
            self.phase = reasoning.phase
            if self.phase is Phase.ANSWERING:
                self._start_answer()

    def _close_thinking(self, reasoning: ReasoningState) -> None:
        if self._force_markers(reasoning.close()):
            self._start_answer()

    def _force_markers(self, tokens: list[int]) -> bool:
        """Append tokens that belong to neither the thinking nor the answer. Return whether all of them fit."""
        fitting = tokens[: self.room]
        for token in fitting:
            self._record(token, None)
        self.forced += len(fitting)
        return len(fitting) == len(tokens)

    def _start_answer(self) -> None:
        self.phase = Phase.ANSWERING
        self._force_markers(self.request.answer_prefix)
        self._answer = self._new_answer()

    def _new_answer(self) -> Detokenizer:
        if self.structured:  # Decode to exactly the text that the masks checked.
            return Detokenizer(self.request.vocabulary.decode, [])
        if self._reasoning and self.phase is Phase.ANSWERING:
            return self._reasoning.free_answer(self.request.prompt[-CONTEXT_TOKENS:] + self.output)
        return Detokenizer(self.request.decode, self.last_tokens)

    def _take_answer(self, token: int, logprobs: Logprobs | None) -> None:
        structured = self.structured
        # A stop token that the constraint needs as text cannot cut the answer short.
        if token in self.request.ends and (structured is None or structured.cursor.can_end()):
            self._end_on(token, logprobs)
        elif structured is None or (closing := structured.advance([token], self.room)) is None:
            self._write(token, logprobs)
        else:
            self._close_early(closing)

    def _fast_forward(self) -> None:
        """Append every token that needs no logits (jump-forward decoding), and finish the sample if it is done."""
        while self.active:
            structured = self.structured if self.phase is Phase.ANSWERING else None
            if structured and structured.cursor.must_end():
                self._end()
            elif not self.room:
                if self._reasoning and self._reasoning.holds_text and not self.structured:
                    self._start_answer()
                self._finish("length")
            elif self.phase is Phase.THINKING and self._reasoning and self.room <= self._reasoning.least_room:
                self.closed_early = self.room <= self._reasoning.reserved
                self._close_thinking(self._reasoning)
            elif structured and structured.scored:
                self.active = False
            elif structured and structured.may_force and (tokens := structured.cursor.forced_tokens()):
                if (closing := structured.advance(tokens, self.room)) is None:
                    self._force(tokens)
                else:
                    self._close_early(closing)
            else:
                return

    def _close_early(self, closing: list[int]) -> None:
        self.closed_early = True
        self._force(closing)
        self._end()

    def _force(self, tokens: list[int]) -> None:
        for token in tokens:
            if self.result is None and not self.room:
                self._finish("length")
            if self.result is not None:
                return
            self.forced += 1
            self._write(token, None)

    def _write(self, token: int, logprobs: Logprobs | None) -> None:
        self._record(token, logprobs)
        self._answer.append(token)
        checker = self._stop_checker
        if checker.strings and (stop := checker.match_string(self._answer.read(), len(self.output))):
            self._finish("stop", stop)

    def _record(self, token: int, logprobs: Logprobs | None) -> None:
        if self.logprobs is not None:
            self.logprobs.append(logprobs or self._logprobs_of_forced(token))
        self.tokens.append(token)
        self.output.append(token)

    def _logprobs_of_forced(self, token: int) -> Logprobs:
        decode, asked = self.request.token_decoder(self.last_tokens), self.request.params.logprob_token_ids or ()
        others = {
            other: Logprob(-np.inf, self.request.vocabulary.size, decode(other)) for other in asked if other != token
        }
        return {token: Logprob(0.0, 1, decode(token)), **others}

    def _end(self) -> None:
        """End a complete answer, with an end token if there is room for one."""
        if self.result is not None:
            return
        if self.room and self.request.model_ends:
            self._record(self.request.model_ends[0], None)
            self.forced += 1
        self._finish("stop")

    def _end_on(self, token: int, logprobs: Logprobs | None) -> None:
        self._record(token, logprobs)
        self._finish("stop", self._stop_checker.stop_on_token(token, self._answer))

    def _finish(self, reason: FinishReason, stop: Stop | None = None) -> None:
        if stop is None:
            text = self._answer.read(final=True)
            stop = Stop(None, text, text)
        output = self._report(self._stop_checker.final_text(stop), "length" if self.closed_early else reason)
        output.stop_reason = stop.reason
        cut_off = reason == "length"
        validate(output, self.structured, stop, cut_off=cut_off, thinking=cut_off and self.phase is not Phase.ANSWERING)
        self.active, self.result = False, output

    def _report(self, text: str, reason: FinishReason | None = None) -> CompletionOutput:
        shown = self.request.params.detokenize
        output = CompletionOutput(self.index, text if shown else "", self.output[:], finish_reason=reason)
        output.probabilities = self.probabilities
        if self._reasoning is not None and shown:
            output.reasoning = self._reasoning.text(final=reason is not None)
        if self.logprobs is not None:
            output.logprobs = self.logprobs[:]
            pairs = zip(self.output, self.logprobs, strict=True)
            output.cumulative_logprob = sum((entries[token].logprob for token, entries in pairs), 0.0)
        return output
