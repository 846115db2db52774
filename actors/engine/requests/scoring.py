"""Sequences that sample nothing, and only read how likely the model finds their tokens."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import SAMPLING_ROW
from ....kernels.reference import Kernels
from ....params.outputs import Logprob
from ..scheduling.prefix_cache import common_length
from ..scheduling.sequence import Sequence
from .detokenizer import CONTEXT_TOKENS, DecodeToken
from .request import EngineRequest
from .sample import Sample

Spelling = tuple[int, ...]


class ScoredSequence(Sequence):
    """It needs the logits of all its tokens from some position on, which may take several steps."""

    def __init__(self, request: EngineRequest, tokens: list[int], position: int) -> None:
        super().__init__(tokens, request.root, request.images)
        self.request = request
        self._position = position
        self.active = position < len(tokens)

    @property
    def first_logit(self) -> int:
        return self._position

    def _advance(self, rows: int) -> None:
        self._position += rows
        self.active = self._position < len(self.tokens)


class PromptLogprobsSequence(ScoredSequence):
    def __init__(self, request: EngineRequest) -> None:
        super().__init__(request, request.keyed_prompt()[:-1], 0)
        self.logprobs: list[dict[int, Logprob] | None] = [None]
        self.has_nan = False

    def targets(self, rows: int) -> list[int]:
        """The token that follows each of its next rows of logits."""
        return self.request.prompt[self._position + 1 : self._position + 1 + rows]

    def token_decoders(self, rows: int) -> list[DecodeToken]:
        ends = range(self._position + 1, self._position + 1 + rows)
        return [self.request.token_decoder(self.request.prompt[max(0, end - CONTEXT_TOKENS) : end]) for end in ends]

    def record(self, logprobs: list[dict[int, Logprob]]) -> None:
        self.has_nan |= any(math.isnan(entry.logprob) for entries in logprobs for entry in entries.values())
        self.logprobs += logprobs
        self._advance(len(logprobs))


class ChoiceScorer:
    """The probability of each choice after a sample's tokens so far.

    The choices' spellings form a tree. Each sequence follows one path, and scores only the forks that no earlier
    one has reached. The prefix cache gives it the rest.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        request = sample.request
        assert request.constraint is not None
        labels = list(dict.fromkeys(request.constraint.params.choice or ()))
        self._spellings = {label: _spell(sample, label) for label in labels}
        ordered = sorted(labels)
        # A label that starts another one is told from it only by its end.
        self._ended = {label for label, after in pairwise(ordered) if after.startswith(label)}
        self.logprobs: dict[Spelling, dict[int, float]] = defaultdict(dict)
        """For each fork, the tokens that leave it."""
        paths = set()
        for label, spelling in self._spellings.items():
            for depth, token in enumerate(spelling):
                self.logprobs[spelling[:depth]][token] = 0.0
            if label in self._ended:
                self.logprobs[spelling].update(dict.fromkeys(request.model_ends, 0.0))
            paths.add(spelling if label in self._ended else spelling[:-1])
        self.sequences: list[ScoredSequence] = []
        previous: list[int] | None = None
        for path in map(list, sorted(paths, reverse=True)):  # The longest first, so that it covers its prefixes.
            reached = -1 if previous is None else common_length(previous, path)
            if reached < len(path):
                self.sequences.append(ChoiceSequence(self, path, reached + 1))
            previous = path

    def choose(self, kernels: Kernels) -> None:
        """Draw a label as a token is drawn, with the labels' log-probabilities as the logits."""
        scores = torch.tensor([self._score(label) for label in self._spellings], dtype=torch.float64)
        probabilities = dict(zip(self._spellings, scores.softmax(0).tolist(), strict=True))
        if any(map(math.isnan, probabilities.values())):
            self.sample.fail("the model's logits are not numbers, so the choices have no scores")
            return
        row = np.array([self.sample.sampling_row()], SAMPLING_ROW)
        [index] = kernels.sample(scores[None].float().to(kernels.device), row)
        self.sample.choose(list(list(self._spellings.values())[index]), probabilities)

    def _score(self, label: str) -> float:
        spelling = self._spellings[label]
        score = sum(self.logprobs[spelling[:depth]][token] for depth, token in enumerate(spelling))
        if label in self._ended:
            score += np.logaddexp.reduce([self.logprobs[spelling][token] for token in self.sample.request.model_ends])
        return score


class ChoiceSequence(ScoredSequence):
    def __init__(self, scorer: ChoiceScorer, path: list[int], depth: int) -> None:
        self._forks, self._start = scorer.logprobs, len(scorer.sample.tokens)
        super().__init__(scorer.sample.request, scorer.sample.tokens + path, self._start - 1 + depth)

    def record(self, logprobs: Tensor) -> None:
        for end, row in enumerate(logprobs, start=self._position + 1):
            fork = self._forks[tuple(self.tokens[self._start : end])]
            fork.update(zip(fork, row[list(fork)].tolist(), strict=True))
        self._advance(len(logprobs))


def _spell(sample: Sample, label: str) -> Spelling:
    spelling = sample.request.vocabulary.spell(label.encode())
    if spelling is None:
        raise ValueError(f"the model's tokens cannot spell the choice {label!r}")
    if len(spelling) > sample.room:
        raise ValueError(f"the choice {label!r} has {len(spelling)} tokens, and max_tokens leaves {sample.room}")
    return tuple(spelling)
