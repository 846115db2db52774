"""Tracks one request in the engine: its samples, their retries, and the outputs that report them."""

import msgspec

from ....kernels.reference import Kernels
from ....params.outputs import CompletionOutput, RequestOutput, TokenCounts
from ....params.sampling import RequestOutputKind
from ..scheduling.sequence import Sequence
from .request import EngineRequest
from .retries import deserves_retry
from .sample import Sample
from .scoring import ChoiceScorer, PromptLogprobsSequence


class SequenceGroup:
    def __init__(self, request: EngineRequest, kernels: Kernels, counts: TokenCounts) -> None:
        self.request, self._kernels, self._counts = request, kernels, counts
        self._scored_prompt = None if request.params.prompt_logprobs is None else PromptLogprobsSequence(request)
        self._samples = [Sample(request, index) for index in range(request.params.n)]
        self._unsettled = set(range(request.params.n))
        self._scorers: dict[int, ChoiceScorer] = {}
        self._cached_tokens: int | None = None
        self._reported = [CompletionOutput(index, "", []) for index in range(request.params.n)]
        self._prompt_reported = False

    @property
    def finished(self) -> bool:
        return not self._unsettled and not (self._scored_prompt and self._scored_prompt.active)

    def start(self) -> list[Sequence]:
        """Start the request's samples, and return the sequences to schedule first."""
        self._counts.prompt_tokens += len(self.request.prompt)
        for sample in self._samples:
            sample.start()
        return [*filter(None, [self._scored_prompt]), *self._samples, *self.settle()]

    def settle(self) -> list[Sequence]:
        """Score, retry or finalize each sample that has stopped. Return the new sequences to schedule."""
        added: list[Sequence] = []
        for index in sorted(self._unsettled):
            sample = self._samples[index]
            while not sample.active:
                if sample.awaits_scores:
                    added += self._score(sample)
                if sample.result is None:
                    break
                self._count(sample)
                self._scorers.pop(index, None)
                if not deserves_retry(self.request, sample.result, sample.attempt, sample.closed_early):
                    self._unsettled.remove(index)
                    break
                sample = self._samples[index] = Sample(self.request, index, sample.attempt + 1)
                sample.start()
                added.append(sample)
        return added

    def abort(self) -> None:
        sequences = [sequence for scorer in self._scorers.values() for sequence in scorer.sequences]
        for sequence in filter(None, [self._scored_prompt, *self._samples, *sequences]):
            sequence.active = False

    def fail(self, error: str) -> RequestOutput:
        self.abort()
        return RequestOutput.failed(self.request.id, error, self.request.params.n)

    def note_reuse(self, sequence: Sequence) -> None:
        """Record how many prompt tokens came from the prefix cache. Only the first sequence to run counts."""
        if self._cached_tokens is None:
            self._cached_tokens = min(sequence.reused or 0, len(self.request.prompt))
            self._counts.cached_prompt_tokens += self._cached_tokens

    def output(self) -> RequestOutput | None:
        """Return the request's final output or its streamed progress, or None if there is nothing new to report."""
        request = self.request
        scored = self._scored_prompt
        if not self.finished and (not request.streamed or (scored and (scored.active or scored.has_nan))):
            return None
        if scored and scored.has_nan:
            return RequestOutput.failed(
                request.id, "the model's logits for the prompt are not numbers", request.params.n
            )
        samples = [sample.progress() for sample in self._samples]
        prompt_logprobs = scored.logprobs if scored else None
        if request.streamed:
            pairs = zip(self._reported, samples, strict=True)
            deltas = [_difference(before, now) for before, now in pairs if _has_news(before, now)]
            if not deltas and not self.finished:
                return None
            self._reported = samples
            if request.params.output_kind is RequestOutputKind.DELTA:
                samples, prompt_logprobs = deltas, None if self._prompt_reported else prompt_logprobs
                self._prompt_reported = True
        cached = self._cached_tokens or 0
        output = RequestOutput(
            str(request.id), request.prompt_text, request.prompt, samples, self.finished, prompt_logprobs, cached
        )
        output.resampled = any(sample.attempt for sample in self._samples)
        return output

    def _score(self, sample: Sample) -> list[Sequence]:
        scorer = self._scorers.get(sample.index)
        if scorer is None:
            try:
                scorer = self._scorers[sample.index] = ChoiceScorer(sample)
            except ValueError as error:
                sample.fail(str(error))
                return []
        if any(sequence.active for sequence in scorer.sequences):
            return []
        if not (sequences := scorer.next_round()):
            scorer.choose(self._kernels)
        return [*sequences]

    def _count(self, sample: Sample) -> None:
        self._counts.generated_tokens += len(sample.output)
        self._counts.forced_tokens += sample.forced


def _has_news(before: CompletionOutput, now: CompletionOutput) -> bool:
    return len(now.token_ids) > len(before.token_ids) or now.finish_reason != before.finish_reason


def _difference(before: CompletionOutput, now: CompletionOutput) -> CompletionOutput:
    seen = len(before.token_ids)
    return msgspec.structs.replace(
        now,
        text=now.text[len(before.text) :],
        token_ids=now.token_ids[seen:],
        logprobs=now.logprobs and now.logprobs[seen:],
        reasoning=now.reasoning and now.reasoning[len(before.reasoning or "") :],
    )
