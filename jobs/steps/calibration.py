"""Batch calibration (Zhou et al., 2024): subtracts from each label's log-probability its mean over sampled rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...params.errors import InputError, RunError
from .answers import Answer, Asker, Question
from .step import Rounds, RowKey
from .task import TaskConfig

CALIBRATION_ROWS = 512
MIN_CALIBRATION_ROWS = 8
"""The fewest rows that calibration accepts, or one per label if that is more. Fewer would not measure the bias."""


class Calibrated:
    """Removes the model's bias from the scores of another asker's answers, and chooses their labels again."""

    def __init__(self, inner: Asker, means: Mapping[str, float]) -> None:
        self._inner, self._means = inner, means

    def ask(self, questions: Sequence[Question]) -> Rounds[list[list[Answer]]]:
        results = yield from self._inner.ask(questions)
        for question, answers in zip(questions, results, strict=True):
            for answer in (each for each in answers if each.sample.valid):
                self._calibrate(answer, question.key._replace(chunk=answer.chunk_index))
        return results

    def _calibrate(self, answer: Answer, key: RowKey) -> None:
        sample = answer.sample
        if sample.probabilities is None or sample.probabilities.keys() != self._means.keys():
            sample.valid, sample.error = False, "calibrate needs each row to score the job's own choices"
            return
        scores = _logs(sample.probabilities.values()) - [self._means[label] for label in sample.probabilities]
        weights = np.exp(scores - scores.max())
        choose_again(answer, dict(zip(sample.probabilities, (weights / weights.sum()).tolist(), strict=True)), key)


def label_means(answers: Sequence[Answer], task: TaskConfig) -> dict[str, float]:
    """Return each label's mean log-probability over the answers to a sample. Too small a sample is an error."""
    labels = list(task.constraint.labels() if task.constraint else ())
    samples = [answer.sample for answer in answers if answer.sample.index == 0]
    scored = [
        scores for each in samples if each.valid and (scores := each.probabilities) and scores.keys() == {*labels}
    ]
    if samples and not scored:
        [(cause, _)] = Counter(each.error or "the row has choices of its own" for each in samples).most_common(1)
        raise RunError(f"cannot calibrate, since no row of the sample was scored, most often with: {cause}")
    if len(scored) < (needed := max(MIN_CALIBRATION_ROWS, len(labels))):
        raise InputError(
            f"calibrate needs at least {needed} rows to measure the model's bias, and got {len(scored)}; "
            "start with more rows, or leave calibrate out"
        )
    means = np.mean([_logs(scores[label] for label in labels) for scores in scored], axis=0)
    return dict(zip(labels, means.tolist(), strict=True))


def choose_again(answer: Answer, probabilities: dict[str, float], key: RowKey) -> None:
    """Replace an answer's label probabilities, and pick its label again as the engine's sampler would."""
    sample, scores = answer.sample, _logs(probabilities.values())
    if answer.params.temperature == 0:
        index = int(scores.argmax())
    else:
        from ...actors.engine.sampling.labels import draw_label  # It loads torch, which a greedy job never needs.

        # A dataset's row has no index, but its probabilities depend only on its prompt.
        salt = hash(tuple(scores)) if key.row is None else key.salt
        index = draw_label(scores.tolist(), answer.params, salt, sample.index)
    assert answer.params.structured_outputs is not None
    if (label := answer.params.structured_outputs.labels()[list(probabilities)[index]]).value != sample.parsed:
        sample.logprobs = None  # They are those of another label's tokens.
    sample.text, sample.parsed = label
    sample.probabilities = probabilities


def _logs(probabilities: Iterable[float]) -> NDArray[np.float64]:
    return np.asarray(np.log(np.maximum(list(probabilities), np.finfo(np.float64).tiny)), np.float64)
