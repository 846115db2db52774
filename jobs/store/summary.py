"""`Summary`: counts of a job's rows by outcome, with its tokens, errors and warnings."""

import re
from collections import Counter
from typing import Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ..student.guarantee import STUDENT, Guarantee

_OUTCOMES = ("valid", "cut_off", "invalid", "failed")
_COUNTS = ("rows", "reused_rows", "samples", *_OUTCOMES, "unfinished", "conflicts", "input_tokens", "generated_tokens")
_KEPT_CAUSES = 32
_SHOWN_CAUSES = 3


class Summary(msgspec.Struct, kw_only=True):
    """Counts for a job's whole output, including earlier runs. Each sample is valid, cut off, invalid or failed."""

    rows: int = 0
    """The number of input rows that the output covers."""
    resumed_rows: int = 0
    """The number of input rows that earlier runs had already finished."""
    reused_rows: int = 0
    """The number of input rows that needed no request, since `reuse` had their answers."""
    samples: int = 0
    """The number of output rows. An input row has several with n > 1 or with unmerged chunks."""
    valid: int = 0
    cut_off: int = 0
    """The number of samples that are not valid because max_tokens or the context length ended the answer."""
    invalid: int = 0
    """The number of samples whose answer is complete but not valid."""
    failed: int = 0
    """The number of samples with no answer, whose `finish_reason` is "error"."""
    unfinished: int = 0
    """The number of valid answers that max_tokens or the context length ended, so that they may stop short."""
    conflicts: int = 0
    """The number of fields on which the chunks of a long text disagreed."""
    input_tokens: int = 0
    generated_tokens: int = 0
    answered_by: dict[str, int] = {}
    """In a job with steps or a student, the number of valid answers that each of them gave."""
    student_rows: int = 0
    """The number of answers that a student gave, each of which saved a model call."""
    guarantees: list[Guarantee] = []
    """For each step with `min_agreement`, the guarantee and its test result for the latest append or first run."""
    causes: dict[str, int] = {}
    """Counts of the most common error messages, in order. Messages that differ only in numbers count as the first."""
    seconds: float = 0.0
    """How long this run took."""
    retried: int = 0
    """The number of samples that this run's retry ran again."""
    mended: int = 0
    """The number of samples that this run's retry made valid."""
    input_rows: int = 0
    """The number of input rows, including those that `limit` or `sample_rows` left out."""
    estimated_seconds: float | None = None
    """After a run on part of the input, the estimated time for all of it, not counting the model's start."""
    fallbacks: list[str] = []
    """A description of each slow fallback path that this run's engines took."""
    warnings: list[str] = []
    """Signs that the valid answers are useless, such as one answer in nearly every row."""

    @classmethod
    def of_shard(cls, table: pa.Table, prefix: str) -> Self:
        """Build the summary of a table of output rows, whose added columns have `prefix`."""
        names = table.column_names[table.column_names.index(f"{prefix}row_index") :]
        added = {name.removeprefix(prefix): table[name] for name in names}
        summary, valid = cls(samples=len(table)), added["valid"]
        if "sample_index" in added:
            steps, is_first = [added], pc.equal(added["sample_index"], 0)
            starts_row = pc.and_(is_first, pc.equal(added["chunk_index"], 0)) if "chunk_index" in added else is_first
        else:
            infos = (added[f"{name}_info"] for name in list(added)[1 : list(added).index("valid") : 2])
            steps = [
                {field.name: cells for field, cells in zip(info.type, info.flatten(), strict=True)} for info in infos
            ]
            is_first = starts_row = pa.repeat(True, len(table))
        summary.rows, summary.valid = _total(starts_row), _total(valid)
        reasons = pa.nulls(len(table), pa.string())
        for step in steps:
            summary.input_tokens += _total(step["num_input_tokens"].filter(is_first))
            summary.generated_tokens += _total(step["num_generated_tokens"])
            summary.conflicts += _total(pc.list_value_length(step["conflicts"])) if "conflicts" in step else 0
            summary.unfinished += _total(pc.and_(step["valid"], pc.equal(step["finish_reason"], "length")))
            reasons = pc.coalesce(reasons, pc.if_else(step["valid"], None, step["finish_reason"]))
            if "answered_by" in step:
                summary._add_answers(Counter(step["answered_by"].filter(step["valid"]).to_pylist()))
        counts = Counter(reasons.to_pylist())
        summary.failed, summary.cut_off, summary.invalid = counts["error"], counts["length"], counts["stop"]
        summary._add_causes(Counter(added["error"].drop_null().to_pylist()))
        return summary

    def add(self, other: "Summary") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self._add_answers(other.answered_by)
        if other.causes:
            self._add_causes(other.causes)

    def __str__(self) -> str:
        counts = {"valid": self.valid, "cut off": self.cut_off, "invalid": self.invalid, "failed": self.failed}
        outcome = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "valid")
        samples = f", {self.samples:,} samples" if self.samples != self.rows else ""
        resumed = f" ({self.resumed_rows:,} from earlier runs)" if self.resumed_rows else ""
        causes = [f"  {count:,} like: {cause:.200}" for cause, count in list(self.causes.items())[:_SHOWN_CAUSES]]
        lines = [f"{self.rows:,} row{'s' * (self.rows != 1)}{resumed}{samples}: {outcome}", *causes]
        if self.unfinished:
            lines.append(f"A limit on tokens ended {self.unfinished:,} of the valid answers, which may stop short")
        if self.reused_rows:
            lines.append(f"Reused the answers of {self.reused_rows:,} row{'s' * (self.reused_rows != 1)}")
        if self.answered_by:
            lines.append(
                "Valid answers: " + ", ".join(f"{count:,} by {name}" for name, count in self.answered_by.items())
            )
        if self.conflicts:
            lines.append(f"Chunks disagreed on {self.conflicts:,} field{'s' * (self.conflicts != 1)}; see `conflicts`")
        if self.student_rows:
            lines.append(f"The student saved {self.student_rows:,} model call{'s' * (self.student_rows != 1)}")
        for each in self.guarantees:
            lines += (f"{each.step}: " * (len(self.guarantees) > 1) + line for line in each.lines())
        if self.retried:
            lines.append(f"Retried {self.retried:,} sample{'s' * (self.retried != 1)}, and mended {self.mended:,}")
        if self.estimated_seconds is not None:
            duration = _duration(self.estimated_seconds)
            lines.append(f"At this pace, the whole input of {self.input_rows:,} rows would take about {duration}")
        lines += (f"slow: {fallback}" for fallback in self.fallbacks)
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])

    def _add_answers(self, more: dict[str, int]) -> None:
        self.answered_by = dict(Counter(self.answered_by) + Counter(more))
        self.student_rows = self.answered_by.get(STUDENT, 0)

    def _add_causes(self, more: dict[str, int]) -> None:
        examples: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for cause, count in [*self.causes.items(), *more.items()]:
            counts[examples.setdefault(re.sub(r"\d+", "", cause), cause)] += count
        self.causes = dict(counts.most_common(_KEPT_CAUSES))


def _total(column: pa.ChunkedArray) -> int:
    return int(pc.sum(column).as_py() or 0)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} seconds"
