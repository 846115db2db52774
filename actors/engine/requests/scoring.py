"""Sequences that sample nothing, and only read how likely the model finds their tokens."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np
import torch

from ....kernels.batch import SAMPLING_ROW
from ....kernels.reference import Kernels
from ....params.errors import InputError
from ....params.outputs import Logprob
from ..scheduling.sequence import Sequence
from .detokenizer import CONTEXT_TOKENS, DecodeToken
from .request import EngineRequest
from .sample import Sample

Spelling = tuple[int, ...]

SCORE_TOLERANCE = 0.01
"""The most that scores may differ from the exact probabilities, as a total variation distance."""
FEW_LABELS = 8
"""The largest number of labels that is always scored exactly, in one round."""


class ScoredSequence(Sequence):
    """A sequence that samples nothing, and needs the logits of all its tokens from some position on."""

    def __init__(self, request: EngineRequest, tokens: list[int], position: int) -> None:
        super().__init__(tokens, request.root, request.images, request.adapter)
        self.request = request
        self._position = position
        self.active = position < len(tokens)

    @property
    def first_logit(self) -> int:
        return self._position

    def claim(self, rows: int) -> range:
        """Advance past the next `rows` rows of logits, which a step has computed, and return their positions."""
        self._position += rows
        return range(self._position - rows, self._position)

    def settle(self, positions: range) -> None:
        """Note that the logprobs at these positions have arrived, and end the sequence after its last."""
        self.active &= positions.stop < len(self.tokens)


class PromptLogprobsSequence(ScoredSequence):
    def __init__(self, request: EngineRequest) -> None:
        super().__init__(request, request.keyed_prompt()[:-1], 0)
        self.logprobs: list[dict[int, Logprob] | None] = [None]
        self.has_nan = False

    def targets(self, positions: range) -> list[int]:
        """Return the prompt token that follows each position."""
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

    The choices' spellings form a tree, and a fork's probability bounds that of all the labels below it. Rounds of
    sequences score the likeliest forks first, until the rest cannot matter. The prefix cache gives each its path.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        request = sample.request
        assert request.constraint is not None
        self._names = {label.text: name for name, label in request.constraint.labels.items()}
        labels = list(self._names)
        self._spellings = {label: _spell(sample, label) for label in labels}
        # A label that starts another one is told from it only by its end.
        self._ended = {label for label, after in pairwise(sorted(labels)) if after.startswith(label)}
        self.logprobs: dict[Spelling, dict[int, float]] = defaultdict(dict)
        """For each fork, the tokens that leave it."""
        for label, spelling in self._spellings.items():
            for depth, token in enumerate(spelling):
                self.logprobs[spelling[:depth]][token] = 0.0
            if label in self._ended:
                self.logprobs[spelling].update(dict.fromkeys(request.model_ends, 0.0))
        is_greedy = request.params.temperature == 0 and not sample.attempt
        self._is_exact = request.constraint.params.exact_scores or not is_greedy or len(labels) <= FEW_LABELS
        self._scored: set[Spelling] = set()
        self._waiting: dict[Spelling, list[str]] = {(): labels}
        """The labels whose scores are still bounds, by the first fork on their path that is not scored."""
        self._scores = dict.fromkeys(labels, 0.0)
        self.sequences: list[ScoredSequence] = []

    def next_round(self) -> list[ScoredSequence]:
        """Return the sequences to run once the last round's have ended, or none if it is time to `choose`."""
        for fork in self._scored & self._waiting.keys():
            for label in self._waiting.pop(fork):
                self._descend(label, len(fork))
        self.sequences = []
        for fork in sorted(self.logprobs if self._is_exact else self._forks_that_matter(), reverse=True):
            if fork not in self._scored:  # The longest come first, and score their prefixes on the way.
                depth = next(depth for depth in range(len(fork) + 1) if fork[:depth] not in self._scored)
                self._scored.update(fork[:end] for end in range(depth, len(fork) + 1))
                self.sequences.append(ChoiceSequence(self, list(fork), depth))
        return self.sequences

    def choose(self, kernels: Kernels) -> None:
        """Draw a label as a token is drawn, with the labels' log-probabilities as the logits, on a CPU's kernels."""
        shares = {label: math.log(len(labels)) for labels in self._waiting.values() for label in labels}
        logprobs = [score - shares.get(label, 0) for label, score in self._scores.items()]
        scores = torch.tensor(logprobs, dtype=torch.float64)
        probabilities = dict(zip(self._names.values(), scores.softmax(0).tolist(), strict=True))
        if any(map(math.isnan, probabilities.values())):
            self.sample.fail("the model's logits are not numbers, so the choices have no scores")
            return
        row = np.array([self.sample.sampling_row()], SAMPLING_ROW)
        [index] = kernels.sample(scores[None].float(), row)
        self.sample.choose(list(list(self._spellings.values())[index]), probabilities)

    def _descend(self, label: str, start: int) -> None:
        """Add to a label's score the forks on its path that are scored, from this depth on."""
        spelling, ends = self._spellings[label], self.sample.request.model_ends
        for depth in range(start, len(spelling) + (label in self._ended)):
            if (fork := spelling[:depth]) not in self._scored:
                self._waiting.setdefault(fork, []).append(label)
                return
            found, is_end = self.logprobs[fork], depth == len(spelling)
            self._scores[label] += (
                np.logaddexp.reduce([found[end] for end in ends]) if is_end else found[spelling[depth]]
            )

    def _forks_that_matter(self) -> list[Spelling]:
        """Return the unscored nodes of the labels' token tree that the next round must score.

        The least likely are skipped if they total at most SCORE_TOLERANCE and cannot hold the best label.
        """
        bounds = {fork: self._scores[labels[0]] for fork, labels in self._waiting.items()}
        bounded = {label for labels in self._waiting.values() for label in labels}
        exact = [score for label, score in self._scores.items() if label not in bounded]
        top, forks = max([*exact, *bounds.values()]), sorted(bounds, key=bounds.__getitem__)
        allowance = SCORE_TOLERANCE * sum(math.exp(score - top) for score in [*exact, *bounds.values()])
        totals = accumulate(math.exp(bounds[fork] - top) for fork in forks)
        needed = [fork for fork, total in zip(forks, totals, strict=True) if total > allowance]
        best = max(exact, default=-math.inf)
        return needed or [fork for fork in forks if bounds[fork] >= best]


class ChoiceSequence(ScoredSequence):
    def __init__(self, scorer: ChoiceScorer, path: list[int], depth: int) -> None:
        self._forks, self._start = scorer.logprobs, len(scorer.sample.tokens)
        super().__init__(scorer.sample.request, scorer.sample.tokens + path, self._start - 1 + depth)

    def forks(self, positions: range) -> list[dict[int, float]]:
        """Return, for each position, the scorer's dict of the tokens whose logprobs the caller must fill in."""
        return [self._forks[tuple(self.tokens[self._start : position + 1])] for position in positions]


def _spell(sample: Sample, label: str) -> Spelling:
    spelling = sample.request.vocabulary.spell(label.encode())
    if spelling is None:
        raise InputError(f"the model's tokens cannot spell the choice {label!r}")
    if len(spelling) > sample.room:
        raise InputError(f"the choice {label!r} has {len(spelling)} tokens, and max_tokens leaves {sample.room}")
    return tuple(spelling)
