"""How a job's rows came out."""

import re
from collections import Counter
from typing import Self

import msgspec
import pyarrow as pa

COUNTED_COLUMNS = ("sample_index", "valid", "error", "finish_reason", "num_input_tokens", "num_generated_tokens")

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

    @classmethod
    def of_shard(cls, table: pa.Table, prefix: str) -> Self:
        summary = cls(samples=len(table))
        causes: Counter[str] = Counter()
        columns = (table[prefix + name].to_pylist() for name in COUNTED_COLUMNS)
        for sample_index, valid, error, finish_reason, input_tokens, generated_tokens in zip(*columns, strict=True):
            if sample_index == 0:
                summary.rows += 1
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
        for name in self.__struct_fields__:
            if name != "causes":
                setattr(self, name, getattr(self, name) + getattr(other, name))
        self._add_causes(other.causes)

    def __str__(self) -> str:
        counts = {"valid": self.valid, "cut off": self.cut_off, "invalid": self.invalid, "failed": self.failed}
        outcome = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "valid")
        samples = f", {self.samples:,} samples" if self.samples != self.rows else ""
        resumed = f" ({self.resumed_rows:,} from earlier runs)" if self.resumed_rows else ""
        causes = [f"  {count:,} like: {cause:.200}" for cause, count in list(self.causes.items())[:_SHOWN_CAUSES]]
        return "\n".join([f"{self.rows:,} row{'s' * (self.rows != 1)}{resumed}{samples}: {outcome}", *causes])

    def _add_causes(self, more: dict[str, int]) -> None:
        examples: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for cause, count in [*self.causes.items(), *more.items()]:
            counts[examples.setdefault(re.sub(r"\d+", "", cause), cause)] += count
        self.causes = dict(counts.most_common(_KEPT_CAUSES))
