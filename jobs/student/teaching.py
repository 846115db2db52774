"""Trains a student on a model's labels, and tests it on rows that are drawn at random once it is frozen.

The test ranks the student's errors from the most confident down, and lets it answer only above the (k+1)-th error among
the test rows. For it to make more than K errors elsewhere, the test must have drawn at most k of the first K + 1 + k.
That chance is hypergeometric, whatever the data and the student are like, and k is the largest that keeps it small.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .classifier import Classifier, Features
from .guarantee import RISK, Guarantee

ROUND_ROWS, MAX_TRAINING_ROWS, TRAINING_SHARE, MAX_ROUNDS = 250, 3000, 0.15, 5
MAX_TEST_ROWS = 100_000
SLACK = 1e-3
"""Thresholds are this much stricter, so that rounding cannot carry a copy of the row that set one across it."""

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class Rows(Protocol):
    """The input rows of one run, addressed by position, with their features and the model's labels."""

    size: int
    capacity: int
    """How many positions to load at once."""
    label_names: list[str]

    def load(self, positions: Integers) -> Integers:
        """Load rows in place of the previous ones. Return the positions that reach the step, in the given order."""

    def features(self, positions: Integers) -> Features: ...

    def labels(self, positions: Integers) -> Integers:
        """Have the model label these rows. Return indexes into `label_names`, or `len(label_names)` for a failure."""


def teach(rows: Rows, guarantee: Guarantee, classifier: Classifier | None, seed: Sequence[int]) -> Classifier | None:
    """Train a classifier unless one is given, test it against the model, and record the results in `guarantee`.

    Return the classifier, or None if none was given and there are too few rows to train one.
    """
    training_random, test_random = np.random.default_rng(seed).spawn(2)
    drawn = training_random.choice(rows.size, min(rows.size, rows.capacity), replace=False)
    pool = rows.load(drawn)
    count = round(len(pool) * rows.size / len(drawn))
    known_count = count if len(drawn) == rows.size else None
    training = 0 if classifier else min(max(round(TRAINING_SHARE * count), ROUND_ROWS), MAX_TRAINING_ROWS, len(pool))
    strictness = math.sqrt(max(1, 0.05 / (1 - guarantee.min_agreement)))
    tested = min(round(min(5 * math.sqrt(count), 3000) * strictness), MAX_TEST_ROWS)
    risk = RISK / (1 + len(guarantee.recall))
    if training + tested >= count or allowed_errors(guarantee.min_agreement, risk, tested, known_count, training) < 0:
        guarantee.unused_because = (
            f"there are too few rows ({count:,}) to train and test a student for min_agreement, "
            "which takes several hundred at least"
        )
        return classifier
    trained = pool[:0]
    if classifier is None:
        classifier, trained = _train(rows, pool, training)
    order = test_random.choice(rows.size, min(rows.size, MAX_TEST_ROWS * rows.size // count), replace=False)
    scores, labels = _draw_test(rows, classifier, order[~np.isin(order, trained)], tested, guarantee, risk)
    guarantee.training_rows, guarantee.test_rows = len(trained), len(labels)
    _judge(guarantee, rows.label_names, scores, labels, min(tested, len(labels)), known_count, risk)
    return classifier


def sure_labels(scores: Floats, guarantee: Guarantee, label_names: Sequence[str]) -> Integers:
    """Return the student's label for each row of log-probabilities, or -1 where the model must answer."""
    guesses = scores.argmax(axis=1)
    is_sure = _margins(scores) > (-np.inf if guarantee.min_margin is None else guarantee.min_margin)
    for name, test in guarantee.recall.items():
        if test.ceiling is not None:
            is_sure &= (guesses == label_names.index(name)) | (scores[:, label_names.index(name)] < test.ceiling)
    return np.where(is_sure & (guesses < len(label_names)), guesses, -1)


def allowed_errors(
    promise: float, risk: float, tested: int, count: int | None = None, trained: int = 0, scale: float = 1
) -> int:
    """Return the most test errors (k) with which a guarantee still holds, or -1 if the test is too small.

    Args:
        promise: The share of all rows that must be right.
        risk: The chance that the promise may fail.
        tested: How many rows were drawn at random from those not trained on.
        count: The number of all rows. If it is unknown, the binomial tail bounds the hypergeometric one for any number.
        trained: How many of all rows were trained on.
        scale: A factor of at most 1 on the errors that the promise allows.
    """
    from scipy import stats  # Only the test needs it, and it is slow to load.

    share, errors = (1 - Fraction(str(promise))) * Fraction(scale), np.arange(tested)
    if count is None:
        chances = stats.binom.cdf(errors, tested, float(share))
    else:
        first_errors = np.minimum(math.floor(share * count) + 1 + errors, count - trained)
        chances = stats.hypergeom.cdf(errors, count - trained, first_errors, tested)
    return int(np.argmin(np.append(chances <= risk, False))) - 1


def _train(rows: Rows, pool: Integers, count: int) -> tuple[Classifier, Integers]:
    """Train by active learning: label random rows first, then rounds of the rows that the student is least sure of.

    Return the classifier and the positions of its `count` training rows.
    """
    features, chosen = rows.features(pool), np.arange(min(ROUND_ROWS, count))
    labels, step = rows.labels(pool[chosen]), max(ROUND_ROWS, math.ceil((count - ROUND_ROWS) / (MAX_ROUNDS - 1)))
    while True:
        classifier = Classifier.fit(features[chosen], labels, len(rows.label_names) + 1)
        if len(chosen) == count:
            return classifier, pool[chosen]
        margins = _margins(classifier.log_probabilities(features))
        margins[chosen] = np.inf
        more = np.argsort(margins, kind="stable")[: min(step, count - len(chosen))]
        chosen, labels = np.append(chosen, more), np.append(labels, rows.labels(pool[more]))


def _draw_test(
    rows: Rows, classifier: Classifier, order: Integers, count: int, guarantee: Guarantee, risk: float
) -> tuple[Floats, Integers]:
    """Have the model label test rows in `order`. Return the student's log-probabilities and the model's labels.

    It labels `count` rows, and then more until each label of `min_recall` has enough. When to stop depends only on the
    model's labels, so the test rows with a label are a random sample of all rows with that label.
    """
    wanted = {
        rows.label_names.index(name): max(6, -math.log(risk)) / (1 - test.min_recall)
        for name, test in guarantee.recall.items()
    }
    scores, labels = [np.empty((0, len(classifier.bias)))], order[:0]

    def rounds() -> Iterator[Integers]:
        for start in range(0, len(order), rows.capacity):
            loaded = rows.load(order[start : start + rows.capacity])
            while len(loaded):
                size = count - len(labels) if len(labels) < count else max(ROUND_ROWS // 2, len(labels) // 8)
                yield loaded[:size]
                loaded = loaded[size:]

    for positions in rounds():
        scores.append(classifier.log_probabilities(rows.features(positions)))
        labels = np.append(labels, rows.labels(positions))
        if len(labels) >= count and all((labels == label).sum() >= least for label, least in wanted.items()):
            break
    return np.concatenate(scores), labels


def _judge(
    guarantee: Guarantee,
    names: Sequence[str],
    scores: Floats,
    labels: Integers,
    tested: int,
    count: int | None,
    risk: float,
) -> None:
    """Set the confidence thresholds and test counts in `guarantee`, or the reason why the student cannot be used.

    Agreement is judged on the first `tested` rows, whose number was fixed beforehand.
    """
    guesses, is_valid = scores.argmax(axis=1), labels < len(names)
    is_wrong = (guesses != labels) & (guesses < len(names))  # A row that the student expects to fail goes to the model.
    # Rows that the model fails on earn the student no errors to spend on the others.
    valid_share = is_valid[:tested].sum() / max(tested, 1)
    allowed = allowed_errors(guarantee.min_agreement, risk, tested, count, guarantee.training_rows, valid_share)
    if allowed < 0:
        guarantee.unused_because = f"only {is_valid.sum():,} test rows got a valid answer, which is too few"
        return
    if len(margins := np.sort(_margins(scores)[:tested][is_wrong[:tested]])[::-1]) > allowed:
        guarantee.min_margin = float(margins[allowed]) + SLACK
    for name, test in guarantee.recall.items():
        has_label = labels == names.index(name)
        test.rows = int(has_label.sum())
        if (allowed := allowed_errors(test.min_recall, risk, test.rows)) < 0:
            guarantee.unused_because = (
                f"{test.rows:,} of {len(labels):,} test rows had the label {name!r}, too few to test its min_recall"
            )
            return
        if len(missed := np.sort(scores[has_label & is_wrong, names.index(name)])) > allowed:
            test.ceiling = float(missed[allowed]) - SLACK
    is_sure = sure_labels(scores, guarantee, names) >= 0
    guarantee.sure_rows, guarantee.disagreements = int(is_sure.sum()), int((is_sure & is_wrong).sum())
    for name, test in guarantee.recall.items():
        test.misses = int((is_sure & is_wrong & (labels == names.index(name))).sum())
    shares = np.bincount(labels, minlength=len(names))[: len(names)] / is_valid.sum()
    rare = (names[at] for at in np.argsort(shares, kind="stable") if shares[at] < 1.5 * (1 - guarantee.min_agreement))
    guarantee.rare_labels = [name for name in rare if name not in guarantee.recall]
    if count == guarantee.training_rows + len(labels):
        guarantee.unused_because = "it took all of them to test min_recall"
    elif not guarantee.sure_rows:
        guarantee.unused_because = "the labels are too hard for the student, which was sure of no test row"


def _margins(scores: Floats) -> Floats:
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    return np.asarray(first - second)
