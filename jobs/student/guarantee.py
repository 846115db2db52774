"""The statistical guarantee for a student: its targets, its test results, and the thresholds for answering a row."""

import json
from collections.abc import Iterator

import msgspec

RISK = 0.05
"""The highest allowed probability that any guarantee of one run fails."""
STUDENT = "student"
"""The `answered_by` of a student's rows."""

_SHOWN_LABELS = 5


class RecallTest(msgspec.Struct):
    """One label's `min_recall` target, and the result of testing the student against it."""

    min_recall: float
    rows: int = 0
    """The number of test rows to which the model gave the label."""
    misses: int = 0
    """How many of `rows` the student confidently gave another label."""
    ceiling: float | None = None
    """The student gives another label only where its log-probability for this one is lower. None is no limit."""


class Guarantee(msgspec.Struct, kw_only=True):
    """A student's agreement and recall targets and its test results, for the rows of a first run or of one append."""

    step: str
    first_row: int = 0
    last_row: int = 0
    min_agreement: float
    recall: dict[str, RecallTest] = {}
    training_rows: int = 0
    test_rows: int = 0
    sure_rows: int = 0
    """The number of test rows on which the student is confident enough to answer."""
    disagreements: int = 0
    """How many of `sure_rows` got another label, or no valid answer, from the model."""
    min_margin: float | None = None
    """The student answers only where its two likeliest labels' log-probabilities differ by more. None is no limit."""
    rare_labels: list[str] = []
    """The labels that could lose most of their rows while `min_agreement` holds, rarest first."""
    unused_because: str | None = None
    """The reason why the student is not used and the model answers every row. None if the student is used."""

    def covers(self, row: int | None) -> bool:
        return row is not None and self.first_row <= row <= self.last_row

    def lines(self) -> Iterator[str]:
        """Yield sentences that describe the guarantee and its test results to a user."""
        scope = f"rows {self.first_row:,} to {self.last_row:,}"
        if self.unused_because:
            yield f"In {scope}, the model answered all, because {self.unused_because}."
            return
        promises = [f"at least {_percent(self.min_agreement)} have the label that the model would give"]
        promises += (f"{name!r} has a recall of at least {_percent(t.min_recall)}" for name, t in self.recall.items())
        yield (
            f"In {scope}, with {_percent(1 - RISK)} confidence, {', and '.join(promises)}. "
            "This is agreement with the model, not accuracy."
        )
        trained = f"The student learned from {self.training_rows:,} rows. " * bool(self.training_rows)
        yield (
            f"{trained}Of {self.test_rows:,} random test rows, it was sure of {self.sure_rows:,} "
            f"and differed from the model on {self.disagreements:,} of those."
        ) + "".join(f" It missed {t.misses:,} of {t.rows:,} with {name!r}." for name, t in self.recall.items())
        if self.rare_labels:
            shown, more = self.rare_labels[:_SHOWN_LABELS], len(self.rare_labels) - _SHOWN_LABELS
            advice = json.dumps(dict.fromkeys(shown, min(self.min_agreement, 0.9)), ensure_ascii=False)
            yield (
                f"Too rare for min_agreement to protect: {', '.join(shown)}{f' and {more} more' * (more > 0)}. "
                f"The student could miss most of their rows, which min_recall={advice} would prevent."
            )


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"
