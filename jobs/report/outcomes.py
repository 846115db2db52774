"""Counts valid and invalid rows, and groups the invalid ones by the cause of their error."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .answers import AnswerBatch
from .tallies import Picks

MAX_CAUSES = 200
EXAMPLES_OF_A_CAUSE = 3
CAUSE_CHARACTERS = 300
KINDS = {"length": "cut_off", "error": "failed"}
"""The kind of failure for each `finish_reason`. Any other row that is not valid counts as "invalid"."""

# What differs from row to row in one kind of error: its details, the values that it quotes, and numbers.
_DETAILS = re.compile(r"(fails at \S*:|cut off at \d+ tokens:|not valid JSON:|cannot hold).*", re.DOTALL)
_VALUES = re.compile(r"""(column '[^']*')|(?<!\w)(?:'[^']*'?|"[^"]*"?)|\d+(?:[.,]\d+)*""")


@dataclass
class Cause:
    kind: str
    error: str
    """The first error message with this cause, which represents all of them."""
    count: int = 0
    examples: Picks = field(default_factory=lambda: Picks(EXAMPLES_OF_A_CAUSE))


class Outcomes:
    """Counts of a step's valid, cut-off, invalid and failed answers, as in `Summary`, with their causes."""

    def __init__(self) -> None:
        self.rows = self.samples = self.valid = 0
        self.not_valid: Counter[str] = Counter(dict.fromkeys(["cut_off", "invalid", "failed"], 0))
        self._causes: dict[tuple[str, str | None], Cause] = {}

    def add(self, batch: AnswerBatch) -> None:
        self.rows += int(batch.starts_a_row.sum())
        self.samples += len(batch.valid)
        self.valid += sum(batch.valid)
        found = defaultdict(list)
        for offset, is_valid in enumerate(batch.valid):
            if not is_valid:
                kind = KINDS.get(batch.columns["finish_reason"][offset].as_py(), "invalid")
                self.not_valid[kind] += 1
                found[self._key(kind, batch.columns["error"][offset].as_py() or "")].append(offset)
        for key, offsets in found.items():
            self._causes[key].count += len(offsets)
            self._causes[key].examples.offer(batch.place, batch.ranks, offsets)

    def causes(self) -> list[Cause]:
        """Return the causes of errors, the most common first."""
        return sorted(self._causes.values(), key=lambda cause: -cause.count)

    def _key(self, kind: str, error: str) -> tuple[str, str | None]:
        error = error[:CAUSE_CHARACTERS]
        key: tuple[str, str | None] = kind, _VALUES.sub(r"\1", _DETAILS.sub(r"\1", error))
        if key not in self._causes and len(self._causes) >= MAX_CAUSES:
            key, error = (kind, None), "other errors"
        if key not in self._causes:
            self._causes[key] = Cause(kind, error)
        return key
