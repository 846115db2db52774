"""Sequences that sample nothing, and only read how likely the model finds their tokens."""

from abc import abstractmethod
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import SAMPLING_ROW
from ....kernels.reference import Kernels
from ....params.outputs import Logprob
from ..sampling.logprobs import report_logprobs
from ..scheduling.block_pool import common_length
from ..scheduling.sequence import Sequence
from .request import Task
from .sample import Sample

Spelling = tuple[int, ...]


class Reading(Sequence):
    """It needs the logits of all its tokens from some position on, which may take several steps."""

    def __init__(self, task: Task, tokens: list[int], position: int) -> None:
        super().__init__(tokens, task.root)
        self.task = task
        self._position = position
        self.active = position < len(tokens)

    @property
    def first_logit(self) -> int:
        return self._position

    def read(self, logits: Tensor) -> None:
        self._note(self._position, logits.log_softmax(-1))
        self._position += len(logits)
        self.active = self._position < len(self.tokens)

    @abstractmethod
    def _note(self, position: int, logprobs: Tensor) -> None:
        """Row i is the distribution of the token after the one at `position + i`."""


class PromptReading(Reading):
    def __init__(self, task: Task) -> None:
        super().__init__(task, task.prompt[:-1], 0)
        self.logprobs: list[dict[int, Logprob] | None] = [None]

    def _note(self, position: int, logprobs: Tensor) -> None:
        task, rows = self.task, len(logprobs)
        tokens = task.prompt[position + 1 : position + 1 + rows]
        counts = [task.params.prompt_logprobs or 0] * rows
        self.logprobs += report_logprobs(logprobs, tokens, counts, [task.decode_token] * rows)


class Scoring:
    """The probability of each choice after a sample's tokens so far.

    The choices' spellings form a tree. Each reading follows one path, and reads only the forks that no earlier
    reading has reached. The prefix cache gives it the rest.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        task = sample.task
        assert task.constraint is not None
        labels = list(dict.fromkeys(task.constraint.params.choice or ()))
        self._spellings = {label: _spell(task, label) for label in labels}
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
                self.logprobs[spelling].update(dict.fromkeys(task.model_ends, 0.0))
            paths.add(spelling if label in self._ended else spelling[:-1])
        self.readings: list[Reading] = []
        previous: list[int] | None = None
        for path in map(list, sorted(paths, reverse=True)):  # The longest first, so that it covers its prefixes.
            reached = -1 if previous is None else common_length(previous, path)
            if reached < len(path):
                self.readings.append(_PathReading(self, path, reached + 1))
            previous = path

    def choose(self, kernels: Kernels) -> None:
        """Draw a label as a token is drawn, with the labels' log-probabilities as the logits."""
        scores = torch.tensor([self._score(label) for label in self._spellings], dtype=torch.float64)
        probabilities = dict(zip(self._spellings, scores.softmax(0).tolist(), strict=True))
        row = np.array([self.sample.sampling_row()], SAMPLING_ROW)
        [index] = kernels.sample(scores[None].float().to(kernels.device), row)
        self.sample.choose(list(list(self._spellings.values())[index]), probabilities)

    def _score(self, label: str) -> float:
        spelling = self._spellings[label]
        score = sum(self.logprobs[spelling[:depth]][token] for depth, token in enumerate(spelling))
        if label in self._ended:
            score += np.logaddexp.reduce([self.logprobs[spelling][token] for token in self.sample.task.model_ends])
        return score


class _PathReading(Reading):
    def __init__(self, scoring: Scoring, path: list[int], depth: int) -> None:
        self._forks, self._start = scoring.logprobs, len(scoring.sample.tokens)
        super().__init__(scoring.sample.task, scoring.sample.tokens + path, self._start - 1 + depth)

    def _note(self, position: int, logprobs: Tensor) -> None:
        for end, row in enumerate(logprobs, start=position + 1):
            fork = self._forks[tuple(self.tokens[self._start : end])]
            fork.update(zip(fork, row[list(fork)].tolist(), strict=True))


def _spell(task: Task, label: str) -> Spelling:
    spelling = task.vocabulary.spell(label.encode())
    if spelling is None:
        raise ValueError(f"the model's tokens cannot spell the choice {label!r}")
    if len(spelling) > task.max_tokens:
        raise ValueError(f"the choice {label!r} has {len(spelling)} tokens, and max_tokens leaves {task.max_tokens}")
    return tuple(spelling)
