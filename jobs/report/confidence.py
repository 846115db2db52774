"""Thresholds on scored labels: accuracy against the share of rows kept, and each label's precision against recall."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .accuracy import Verdict
from .answers import AnswerBatch
from .metrics import MAX_LABELS
from .tallies import Counts, Spread
from .values import aligned, label

# Steps of 0.001, and finer ones toward 0 and 1, where the probabilities of a large model crowd.
_TAILS = [step / 10**digits for digits in range(4, 10) for step in range(1, 100)]
THRESHOLDS = np.unique(np.round([*(np.arange(1000) / 1000), *_TAILS, *(1 - tail for tail in _TAILS)], 9))
CURVE_POINTS = 100
SHOWN_SHARES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.1)


class Cut(NamedTuple):
    """The result of keeping only the rows whose confidence is at least `threshold`."""

    threshold: float
    kept: float
    """The share of all rows that are kept."""
    accuracy: float | None
    """The accuracy of the kept rows that have a gold value, or None if none has one."""


class Confidence:
    def __init__(self) -> None:
        self.spread = Spread()
        self._rows, self._judged, self._right = np.zeros((3, len(THRESHOLDS)), np.int64)

    def add(self, confidences: NDArray[np.float64], outcomes: list[bool | None] | None) -> None:
        """Count rows' confidences and whether each was right. A NaN confidence is kept only by the threshold 0."""
        self.spread.add(confidences[~np.isnan(confidences)])
        bins = _bins(confidences)
        np.add.at(self._rows, bins, 1)
        if outcomes is not None:
            np.add.at(self._judged, bins, [outcome is not None for outcome in outcomes])
            np.add.at(self._right, bins, [outcome is True for outcome in outcomes])

    def cuts(self) -> list[Cut]:
        """Return the kept share and accuracy at each distinct confidence threshold, from all rows to the fewest."""
        rows, judged, right = (each[::-1].cumsum()[::-1].tolist() for each in (self._rows, self._judged, self._right))
        return [
            Cut(float(THRESHOLDS[step]), rows[step] / rows[0], right[step] / judged[step] if judged[step] else None)
            for step in np.flatnonzero(self._rows).tolist()
        ]

    def main_cuts(self) -> list[Cut]:
        """Return, for each share in SHOWN_SHARES, the highest threshold's cut that keeps at least that share of
        rows.
        """
        cuts = self.cuts()
        return list(dict.fromkeys([cut for cut in cuts if cut.kept >= share][-1] for share in SHOWN_SHARES))


class Point(NamedTuple):
    """A point on a precision-recall curve: a label is predicted wherever its probability is at least `threshold`."""

    threshold: float
    precision: float
    recall: float
    rows: int
    """How many rows get the label."""


class LabelCurve:
    """One label's precision-recall curve."""

    def __init__(self, counts: NDArray[np.int64], support: int) -> None:
        """Build the curve from two histograms of the label's probability: in other rows, and in its `support` rows."""
        self.support = support
        others, own = counts[:, ::-1].cumsum(1)[:, ::-1].tolist()
        self.points = [
            Point(float(THRESHOLDS[at]), own[at] / (own[at] + others[at]), own[at] / support, own[at] + others[at])
            for at in np.flatnonzero(counts[1])[::-1].tolist()
        ]
        """The curve's points by rising recall. Thresholds that add no recall are left out."""

    def for_precision(self, wanted: float) -> Point | None:
        """Return the point with the highest recall among those with the wanted precision."""
        return next((point for point in reversed(self.points) if point.precision >= wanted), None)

    def for_recall(self, wanted: float) -> Point | None:
        """Return the point with the highest precision among those with the wanted recall."""
        enough = (point for point in self.points if point.recall >= wanted)
        return max(enough, key=lambda point: (point.precision, point.recall), default=None)

    def outline(self) -> list[Point]:
        """Return the curve thinned for display, to one point for each percent of recall."""
        return list({int(point.recall * CURVE_POINTS): point for point in self.points}.values())


class LabelCurves:
    """Accumulates each label's probabilities in the rows with a gold value, to build precision-recall curves."""

    def __init__(self, parsed: pa.DataType) -> None:
        self._parsed = parsed
        self._counts: dict[str, NDArray[np.int64]] = {}
        self._golds = Counts[str]()

    def add(self, batch: AnswerBatch, verdicts: list[list[Verdict]]) -> None:
        golds = {offset: row[0].gold for offset, row in enumerate(verdicts) if row}
        names = np.array([label(row[0].gold) if row else None for row in verdicts], object)
        self._golds.add([names[offset] for offset in golds])
        is_judged = np.array([bool(row) and row[0].is_valid for row in verdicts])
        example = next(iter(golds.values()), None)
        is_scored = np.zeros(len(names), bool)
        for choice, offsets, probabilities in batch.scores():
            is_scored[offsets] = True
            kept = is_judged[offsets]
            # The name that this choice has as a gold value: "True" is true if the gold column holds booleans.
            name = label(aligned(example, choice, self._parsed)[1])
            self._count(name, names[offsets[kept]] == name, probabilities[kept])
        for offset in np.flatnonzero(is_judged & ~is_scored):  # An unscored answer passes every threshold.
            verdict = verdicts[offset][0]
            self._count(label(verdict.answer), np.array([verdict.is_right]), np.ones(1))

    def curves(self) -> dict[str, LabelCurve]:
        """Return the curve of each label that is some row's gold value, the commonest first."""
        support = self._golds.counts
        names = sorted((name for name in self._counts if support[name]), key=lambda name: (-support[name], name))
        names = names[::-1] if len(names) == 2 else names  # Of two labels, the rare one is what people look for.
        return {name: curve for name in names if (curve := LabelCurve(self._counts[name], support[name])).points}

    def _count(self, name: str, is_own: NDArray[Any], probabilities: NDArray[np.float64]) -> None:
        if name not in self._counts and len(self._counts) < MAX_LABELS:
            self._counts[name] = np.zeros((2, len(THRESHOLDS)), np.int64)
        if name in self._counts:
            np.add.at(self._counts[name], (is_own.astype(int), _bins(probabilities)), 1)


def _bins(probabilities: NDArray[np.float64]) -> NDArray[np.intp]:
    return np.searchsorted(THRESHOLDS, np.nan_to_num(probabilities).clip(0, 1), side="right") - 1
