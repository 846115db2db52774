"""What is left of an output if the rows below some confidence are put aside."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .tallies import Spread

# Steps of 0.001, and finer ones toward 1, where the confidences of a large model crowd.
THRESHOLDS = np.unique(
    [*(np.arange(1000) / 1000), *(round(1 - step / 10**digits, digits) for digits in range(4, 9) for step in range(10))]
)
SHOWN_SHARES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.1)


class Cut(NamedTuple):
    """The rows whose confidence is at least `threshold`."""

    threshold: float
    kept: float
    """Their share of all rows."""
    accuracy: float | None
    """Among those of them that have a gold value."""


class Confidence:
    def __init__(self) -> None:
        self.spread = Spread()
        self._rows, self._judged, self._right = np.zeros((3, len(THRESHOLDS)), np.int64)

    def add(self, confidences: NDArray[np.float64], outcomes: list[bool | None] | None) -> None:
        """A row with no confidence has NaN, and only the threshold 0 keeps it."""
        self.spread.add(confidences[~np.isnan(confidences)])
        bins = np.searchsorted(THRESHOLDS, np.nan_to_num(confidences).clip(0, 1), side="right") - 1
        np.add.at(self._rows, bins, 1)
        if outcomes is not None:
            np.add.at(self._judged, bins, [outcome is not None for outcome in outcomes])
            np.add.at(self._right, bins, [outcome is True for outcome in outcomes])

    def cuts(self) -> list[Cut]:
        """From all rows to the fewest. Each has the highest threshold that keeps its rows."""
        rows, judged, right = (each[::-1].cumsum()[::-1].tolist() for each in (self._rows, self._judged, self._right))
        return [
            Cut(float(THRESHOLDS[step]), rows[step] / rows[0], right[step] / judged[step] if judged[step] else None)
            for step in np.flatnonzero(self._rows).tolist()
        ]

    def main_cuts(self) -> list[Cut]:
        """The strictest that keeps each of a few round shares."""
        cuts = self.cuts()
        return list(dict.fromkeys([cut for cut in cuts if cut.kept >= share][-1] for share in SHOWN_SHARES))
