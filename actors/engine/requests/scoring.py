"""Sequences that sample nothing, and only read how likely the model finds their tokens."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch

from ....kernels.batch import SAMPLING_ROW
from ....kernels.reference import Kernels
from ....params.errors import InputError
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
        super().__init__(tokens, request.root, request.images, request.adapter)
        self.request = request
        self._position = position
        self.active = position < len(tokens)

    @property
    def first_logit(self) -> int:
        return self._position

    def claim(self, rows: int) -> range:
        """The positions of its next rows of logits, which a step has computed. Their values come later."""
        self._position += rows
        return range(self._position - rows, self._position)

    def settle(self, positions: range) -> None:
        """The values of these rows have come."""
        self.active &= positions.stop < len(self.tokens)


class PromptLogprobsSequence(ScoredSequence):
    def __init__(self, request: EngineRequest) -> None:
        super().__init__(request, request.keyed_prompt()[:-1], 0)
        self.logprobs: list[dict[int, Logprob] | None] = [None]
        self.has_nan = False

    def targets(self, positions: range) -> list[int]:
        """The token that follows each."""
        return self.request.prompt[positions.start + 1 : positions.stop + 1]

    def token_decoders(self, positions: range) -> list[DecodeToken]:
        ends = range(positions.start + 1, positions.stop + 1)
        return [self.request.token_decoder(self.request.prompt[max(0, end - CONTEXT_TOKENS) : end]) for end in ends]

    def record(self, positions: range, logprobs: list[dict[int, Logprob]]) -> None:
        self.has_nan |= any(math.isnan(entry.logprob) for entries in logprobs for entry in entries.values())
        self.logprobs += logprobs
        self.settle(positions)


class ChoiceScorer:
    """The probability of each choice after a sample's tokens so far.

    The choices' spellings form a tree. Each sequence follows one path, and scores only the forks that no earlier
    one has reached. The prefix cache gives it the rest.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        request = sample.request
        assert request.constraint is not None
        self._names = {label.text: name for name, label in request.constraint.labels.items()}
        labels = list(self._names)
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
        """Draw a label as a token is drawn, with the labels' log-probabilities as the logits, on a CPU's kernels."""
        scores = torch.tensor([self._score(label) for label in self._spellings], dtype=torch.float64)
        probabilities = dict(zip(self._names.values(), scores.softmax(0).tolist(), strict=True))
        if any(map(math.isnan, probabilities.values())):
            self.sample.fail("the model's logits are not numbers, so the choices have no scores")
            return
        row = np.array([self.sample.sampling_row()], SAMPLING_ROW)
        [index] = kernels.sample(scores[None].float(), row)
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

    def forks(self, positions: range) -> list[dict[int, float]]:
        """For each, the tokens whose logprobs are wanted, to be filled in."""
        return [self._forks[tuple(self.tokens[self._start : position + 1])] for position in positions]


def _spell(sample: Sample, label: str) -> Spelling:
    spelling = sample.request.vocabulary.spell(label.encode())
    if spelling is None:
        raise InputError(f"the model's tokens cannot spell the choice {label!r}")
    if len(spelling) > sample.room:
        raise InputError(f"the choice {label!r} has {len(spelling)} tokens, and max_tokens leaves {sample.room}")
    return tuple(spelling)
