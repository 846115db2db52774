"""Precision, recall and F1, 95% intervals, and the paired test, all from counts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .tallies import Counts

MAX_LABELS = 1000
RESAMPLES = 400
Z = 1.959964


class Estimate(NamedTuple):
    """A metric's value, with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


class LabelMetrics(NamedTuple):
    """The metrics of one label. As in scikit-learn, a ratio with a zero denominator is 0."""

    precision: float
    recall: float
    f1: float
    support: int


class LabelCounts:
    """Counts of how often each label is the gold value, the answer, or both."""

    def __init__(self) -> None:
        self.gold, self.answered, self.right = Counts[str](), Counts[str](), Counts[str]()

    def metrics(self) -> dict[str, LabelMetrics]:
        """Return each label's metrics, the commonest gold value first, or none if there are more than MAX_LABELS."""
        gold, answered, right = self.gold.counts, self.answered.counts, self.right.counts
        names = sorted(gold.keys() | answered.keys(), key=lambda name: (-gold[name], name))
        if len(names) > MAX_LABELS:
            return {}
        return {
            name: LabelMetrics(
                right[name] / max(1, answered[name]),
                right[name] / max(1, gold[name]),
                2 * right[name] / (gold[name] + answered[name]),
                gold[name],
            )
            for name in names
        }

    def macro_f1(self, mistakes: Mapping[tuple[str, str], int], independent: float) -> Estimate | None:
        """Return macro F1 with a bootstrap interval. `mistakes` counts the known (gold, wrong answer) label pairs."""
        if not (numbers := {name: number for number, name in enumerate(self.metrics())}):
            return None
        neither = len(numbers)
        cells = [(numbers[name], numbers[name], count) for name, count in self.right.counts.items()]
        missed, spurious = self.gold.counts - self.right.counts, self.answered.counts - self.right.counts
        for (gold, answer), count in mistakes.items():
            if gold in numbers and answer in numbers:
                cells.append((numbers[gold], numbers[answer], count))
                missed[gold] -= count
                spurious[answer] -= count
        cells += [(numbers[name], neither, count) for name, count in (+missed).items()]
        cells += [(neither, numbers[name], count) for name, count in (+spurious).items()]
        golds, answers, counts = np.array(cells).T

        def mean_f1(weights: NDArray[Any]) -> float:
            right = np.bincount(golds, weights * (golds == answers), neither + 1)[:-1]
            both = (np.bincount(golds, weights, neither + 1) + np.bincount(answers, weights, neither + 1))[:-1]
            return float((2 * right[both > 0] / both[both > 0]).mean())

        return bootstrap(counts, mean_f1, independent)


def item_metrics(rows: Mapping[tuple[int, int, int], int], independent: float) -> dict[str, Estimate]:
    """Return micro-averaged precision, recall and F1 over the items of array answers.

    `rows` counts the rows by their numbers of (correct, gold, answered) items.
    """
    (right, gold, answered), counts = np.array(list(rows)).T, np.array(list(rows.values()))

    def ratio(total: NDArray[Any]) -> Estimate:
        return bootstrap(counts, lambda weights: float(weights @ right / (weights @ total or 1)), independent)

    return {"precision": ratio(answered), "recall": ratio(gold), "f1": ratio((gold + answered) / 2)}


def proportion(share: float, trials: float) -> Estimate:
    """Return an observed proportion of `trials` trials, with its 95% Wilson interval."""
    weight = Z**2 / trials
    centre, radius = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return Estimate(share, max(0.0, (centre - radius) / (1 + weight)), min(1.0, (centre + radius) / (1 + weight)))


def bootstrap(counts: NDArray[Any], statistic: Callable[[NDArray[Any]], float], independent: float) -> Estimate:
    """Return `statistic(counts)` with a 95% bootstrap interval. `counts` holds the number of rows in each category.

    The interval is a normal one from the bootstrap's standard error, widened to cover the Wilson interval.
    `independent` is the share of the rows that count as independent: the samples of one input row do not.
    """
    value, rows = statistic(counts), max(1, round(counts.sum() * independent))
    generator = np.random.default_rng(0)
    radius = Z * float(
        np.std([statistic(generator.multinomial(rows, counts / counts.sum())) for _ in range(RESAMPLES)])
    )
    floor = proportion(value, rows)  # Resampling a few rows that are all right would claim certainty.
    return Estimate(value, max(0.0, min(value - radius, floor.low)), min(1.0, max(value + radius, floor.high)))


def paired_p_value(fixed: int, broken: int) -> float:
    """Return the two-sided p-value of McNemar's exact test, a binomial test on the rows fixed or broken."""
    total, fewer = fixed + broken, min(fixed, broken)
    last = math.lgamma(total + 1) - math.lgamma(fewer + 1) - math.lgamma(total - fewer + 1) - total * math.log(2)
    counts = np.arange(fewer, max(0, fewer - 100_000), -1)  # Terms further out vanish.
    tail = math.exp(last) * (1 + float(np.cumprod(counts / (total - counts + 1)).sum()))
    return 1.0 if abs(fixed - broken) <= 1 else min(1.0, 2 * tail)


def paired_difference(fixed: int, broken: int, rows: int) -> Estimate:
    """Return the change in accuracy between two paired runs, with its 95% Agresti-Min interval."""
    centre = (fixed - broken) / (rows + 2)
    radius = Z * math.sqrt(((fixed + broken + 1) / (rows + 2) - centre**2) / (rows + 2))
    return Estimate((fixed - broken) / rows, max(-1.0, centre - radius), min(1.0, centre + radius))
