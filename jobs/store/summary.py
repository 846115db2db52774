"""How a job's rows came out."""

import re
from collections import Counter
from typing import Self

import msgspec
import pyarrow as pa

from ..steps.columns import has_added

COUNTED_COLUMNS = ("sample_index", "valid", "error", "finish_reason", "num_input_tokens", "num_generated_tokens")

_COUNTS = ("rows", "samples", "valid", "cut_off", "invalid", "failed", "input_tokens", "generated_tokens")
_KEPT_CAUSES = 32
_SHOWN_CAUSES = 3


class Summary(msgspec.Struct, kw_only=True):
    """The whole output, with what earlier runs wrote. A sample is one of valid, cut_off, invalid and failed."""

    rows: int = 0
    """Rows of the input."""
    resumed_rows: int = 0
    """Those that earlier runs had finished."""
    samples: int = 0
    """Rows of the output."""
    valid: int = 0
    cut_off: int = 0
    """Not valid, because max_tokens or the context ended the answer."""
    invalid: int = 0
    """Complete, but not valid."""
    failed: int = 0
    """No answer: `finish_reason` is "error"."""
    input_tokens: int = 0
    generated_tokens: int = 0
    causes: dict[str, int] = {}
    """The commonest errors, commonest first. Of errors that differ only in numbers, the first stands for all."""
    seconds: float = 0.0
    """How long this run took."""
    retried: int = 0
    """The samples that this run's retry ran again."""
    mended: int = 0
    """How many more samples are valid for it."""
    input_rows: int = 0
    """Rows of the input, with those that `limit` or `sample_rows` left out."""
    estimated_seconds: float | None = None
    """If some were left out, how long all would take at this run's pace, once the model has started."""
    fallbacks: list[str] = []
    """Each a way in which this run's engines were slower than they could be."""

    @classmethod
    def of_shard(cls, table: pa.Table, prefix: str) -> Self:
        summary = cls(samples=len(table))
        causes: Counter[str] = Counter()
        columns = (table[prefix + name].to_pylist() for name in COUNTED_COLUMNS)
        has_chunks = has_added(table.schema, prefix, "chunk_index")
        chunks = table[f"{prefix}chunk_index"].to_pylist() if has_chunks else [0] * len(table)
        for chunk, sample, valid, error, finish_reason, input_tokens, generated_tokens in zip(
            chunks, *columns, strict=True
        ):
            if sample == 0:
                summary.rows += not chunk
                summary.input_tokens += input_tokens
            summary.generated_tokens += generated_tokens
            if valid:
                summary.valid += 1
                continue
            causes[error] += 1
            summary.failed += finish_reason == "error"
            summary.cut_off += finish_reason == "length"
            summary.invalid += finish_reason == "stop"
        summary._add_causes(causes)
        return summary

    def add(self, other: "Summary") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if other.causes:
            self._add_causes(other.causes)

    def __str__(self) -> str:
        counts = {"valid": self.valid, "cut off": self.cut_off, "invalid": self.invalid, "failed": self.failed}
        outcome = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "valid")
        samples = f", {self.samples:,} samples" if self.samples != self.rows else ""
        resumed = f" ({self.resumed_rows:,} from earlier runs)" if self.resumed_rows else ""
        causes = [f"  {count:,} like: {cause:.200}" for cause, count in list(self.causes.items())[:_SHOWN_CAUSES]]
        lines = [f"{self.rows:,} row{'s' * (self.rows != 1)}{resumed}{samples}: {outcome}", *causes]
        if self.retried:
            lines.append(f"Retried {self.retried:,} sample{'s' * (self.retried != 1)}, and mended {self.mended:,}")
        if self.estimated_seconds is not None:
            duration = _duration(self.estimated_seconds)
            lines.append(f"At this pace, the whole input of {self.input_rows:,} rows would take about {duration}")
        return "\n".join([*lines, *(f"slow: {fallback}" for fallback in self.fallbacks)])

    def _add_causes(self, more: dict[str, int]) -> None:
        examples: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for cause, count in [*self.causes.items(), *more.items()]:
            counts[examples.setdefault(re.sub(r"\d+", "", cause), cause)] += count
        self.causes = dict(counts.most_common(_KEPT_CAUSES))


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} seconds"
