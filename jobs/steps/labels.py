"""Scored choices after the engine: averaged over chunks, calibrated, and chosen again."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...params.outputs import CompletionOutput
from ...params.sampling import SamplingParams

Scores = dict[str, float]
"""A number for each label."""


def averaged(probabilities: Sequence[Scores], weights: Sequence[int]) -> Scores:
    labels = list(probabilities[0])
    table = [[each[label] for label in labels] for each in probabilities]
    return dict(zip(labels, np.average(table, axis=0, weights=weights).tolist(), strict=True))


def mean_logprobs(probabilities: Sequence[Scores]) -> Scores:
    labels = list(probabilities[0])
    means = np.mean([_logs(each[label] for label in labels) for each in probabilities], axis=0)
    return dict(zip(labels, means.tolist(), strict=True))


def calibrated(probabilities: Scores, means: Mapping[str, float]) -> Scores:
    """Batch calibration (Zhou et al., 2024): each log-probability less its mean, normalised again."""
    scores = _logs(probabilities.values()) - [means[label] for label in probabilities]
    return dict(zip(probabilities, _softmax(scores).tolist(), strict=True))


def choose_again(sample: CompletionOutput, probabilities: Scores, params: SamplingParams, *salts: int) -> None:
    """Give the sample these probabilities, and a label that is drawn from them as the engine draws one."""
    label = list(probabilities)[_draw(_logs(probabilities.values()), params, [*salts, sample.index])]
    if label != sample.parsed:
        sample.logprobs = None  # They are those of another label's tokens.
    sample.text = sample.parsed = label
    sample.probabilities = probabilities


def _draw(logprobs: NDArray[np.float64], params: SamplingParams, noise: list[int]) -> int:
    if params.temperature == 0:
        return int(logprobs.argmax())
    weights = _softmax(logprobs / params.temperature)
    weights[weights < params.min_p * weights.max()] = 0
    if 0 < params.top_k < len(weights):
        weights[weights < np.sort(weights)[-params.top_k]] = 0
    ranked = np.sort(weights)[::-1]
    weights[weights < ranked[np.searchsorted(ranked.cumsum(), params.top_p * ranked.cumsum()[-1])]] = 0
    random = np.random.default_rng([number % 2**64 for number in (params.seed or 0, *noise)])
    return int(np.searchsorted(weights.cumsum(), random.random() * weights.cumsum()[-1], side="right"))


def _logs(probabilities: Iterable[float]) -> NDArray[np.float64]:
    return np.log(np.maximum(list(probabilities), np.finfo(np.float64).tiny))


def _softmax(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    weights = np.exp(scores - scores.max())
    return np.asarray(weights / weights.sum())
