"""Lays out the report's charts. Positions are percentages, so a chart fits any width without scaling its text."""

import datetime
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .accuracy import Score
from .confidence import Cut, Point
from .tallies import Spread
from .wording import compact, number, percent, threshold

BINS = 30
TICKS = 4
MATRIX_LABELS = 12
LIMIT_REACH = 3
"""A limit more than this many times the largest value is left off a histogram, since it would squeeze the bars."""


class Tick(NamedTuple):
    position: float
    text: str


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    title: str


class Histogram(NamedTuple):
    bars: list[Bar]
    ticks: list[Tick]
    tallest: int
    limit: float | None
    """The horizontal position of the limit's marker, or None if it is not drawn."""


class Curve(NamedTuple):
    points: list[tuple[float, float]]
    marks: list[tuple[float, float, str]]
    ticks: list[Tick]
    """The ticks of the vertical axis, from the top down."""


class ConfusionMatrix(NamedTuple):
    columns: list[str]
    rows: list[tuple[str, list[int]]]
    """Each gold label with its counts by column. The columns start with the same labels, in the same order."""
    labels: int
    """The number of distinct gold labels, including those that are not shown."""


def histogram(spread: Spread, limit: int | None = None, *, of_days: bool = False) -> Histogram:
    if limit is not None and limit > LIMIT_REACH * spread.max:
        limit = None
    low, high = (spread.min, spread.max) if limit is None else (0, max(spread.max, limit))
    low, high = max(low, -1e300), min(high, 1e300)
    step = _round_step(max(high - low, abs(high) * 1e-9, 1e-300) / BINS if high > low else 1)
    step = max(1, step) if spread.is_integral else step
    first, last = math.floor(low / step + 1e-9), math.floor(high / step + 1e-9)
    is_discrete = spread.is_integral and step == 1
    is_closed = not is_discrete and last > first and math.isclose(last * step, high)
    last -= is_closed  # A confidence of 1 goes with those just under it, and so does a length that is at its limit.
    bins = np.floor(spread.values.clip(low, high) / step + 1e-9).clip(first, last).astype(np.int64) - first
    counts = np.bincount(bins, spread.counts, last - first + 1).astype(int).tolist()
    margin = max(0, (7 - len(counts)) / 2)  # One or two bars would fill the chart.
    width = 100 / (len(counts) + 2 * margin)
    text: Callable[[float], str] = _day if of_days else number

    def position(value: float) -> float:
        return (value / step - first + margin + is_discrete / 2) * width

    bars = []
    for index, count in enumerate(counts):
        start = (first + index) * step
        stop = high if is_closed and first + index == last else start + step - spread.is_integral
        span = text(start) if is_discrete else f"{text(start)} to {text(stop)}"
        if count:
            height = max(1.5, 100 * count / max(counts))
            bars.append(Bar((index + margin + 0.06) * width, 0.88 * width, height, f"{span}: {count:,}"))
    stride = max(step, _round_step(len(counts) * step / (2 if of_days else TICKS + 1)))
    end = (last + (not is_discrete)) * step
    values = [
        each * stride for each in range(math.ceil(first * step / stride - 1e-9), math.floor(end / stride + 1e-9) + 1)
    ]
    for spell in (_day,) if of_days else (compact, number, "{:.12g}".format):
        if len(set(texts := list(map(spell, values)))) == len(values):
            break
    ticks = list(map(Tick, map(position, values), texts))
    return Histogram(bars, ticks, max(counts), None if limit is None else position(limit))


def _round_step(at_least: float) -> float:
    power = 10.0 ** math.floor(math.log10(at_least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= at_least * (1 - 1e-9))


def _day(ordinal: float) -> str:
    return datetime.date.fromordinal(min(max(1, int(ordinal)), datetime.date.max.toordinal())).isoformat()


def curve(cuts: list[Cut], marked: list[Cut]) -> Curve:
    """Lay out the chart of accuracy against the share of rows kept, with a marker at each cut in `marked`."""
    judged = [(cut, cut.accuracy) for cut in cuts if cut.accuracy is not None]
    lowest = min(accuracy for _, accuracy in judged)
    step = _round_step(max(1 - lowest, 0.04) / 5)
    steps = max(1, math.ceil((1 - lowest) / step - 1e-9))
    places = {cut: (100 * cut.kept, 100 * (1 - accuracy) / (steps * step)) for cut, accuracy in judged}
    marks = [
        (
            *places[cut],
            f"confidence at least {threshold(cut.threshold)}: {percent(cut.kept)} kept, {percent(accuracy)} right",
        )
        for cut, accuracy in judged
        if cut in marked
    ]
    ticks = [Tick(100 * each / steps, percent(round(1 - each * step, 6))) for each in range(steps + 1)]
    return Curve(list(places.values()), marks, ticks)


def precision_curve(points: list[Point], marked: list[Point]) -> Curve:
    """Lay out a label's precision-recall chart, with a marker at each point in `marked`."""
    places = {point: (100 * point.recall, 100 * (1 - point.precision)) for point in sorted({*points, *marked})[::-1]}
    marks = [
        (
            *places[point],
            f"{threshold(point.threshold)}: precision {percent(point.precision)}, recall {percent(point.recall)}",
        )
        for point in dict.fromkeys(marked)
    ]
    line = list(places.values())
    return Curve([(0, line[0][1]), *line], marks, [Tick(each, f"{100 - each}%") for each in range(0, 101, 25)])


def matrix(score: Score) -> ConfusionMatrix:
    """Lay out the confusion matrix. If there are too many labels, keep those that are confused most often."""
    golds = score.golds.counts
    confused = [label for gold, answer, _ in score.mistakes() for label in (gold, answer) if label in golds]
    ranked = list(dict.fromkeys([*confused, *golds]))[:MATRIX_LABELS]
    shown = sorted(ranked, key=lambda label: (-golds[label], label))
    strays: Counter[str] = Counter()
    for gold, answer, count in score.mistakes():
        if gold in shown and answer not in shown:
            strays[answer] += count
    named = [*shown, *(answer for answer, _ in strays.most_common(max(0, MATRIX_LABELS - len(shown))))]
    counts = score.pairs.counts
    rows = [[counts[gold, answer] for answer in named] for gold in shown]
    not_valid = [counts[gold, None] for gold in shown]
    others = [golds[gold] - sum(row) - failed for gold, row, failed in zip(shown, rows, not_valid, strict=True)]
    for name, column in (("(other)", others), ("(not valid)", not_valid)):
        if any(column):
            named.append(name)
            rows = [[*row, count] for row, count in zip(rows, column, strict=True)]
    return ConfusionMatrix(named, list(zip(shown, rows, strict=True)), len(golds))
