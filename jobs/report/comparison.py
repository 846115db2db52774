"""Compares two runs on the rows that they have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...params.errors import InputError
from .accuracy import Accuracy, Judge, Path
from .answers import AnswerBatch, Answers
from .distributions import COMMONEST
from .metrics import Estimate, paired_difference, paired_p_value
from .tallies import Counts, Picks, Place
from .values import aligned, json_values, label

SHOWN_ROWS = 10
SIGNIFICANCE = 0.05
NOT_VALID = "(not valid)"


class _Row(NamedTuple):
    key: tuple[int, int]
    """The row's `row_index` and `chunk_index`."""
    offset: int
    cells: tuple[Any, ...]
    is_valid: bool
    answer: Any
    tokens: int


@dataclass
class Side:
    """One run's figures on the compared rows."""

    accuracy: Accuracy | None = None
    valid: int = 0
    tokens: int = 0


@dataclass
class Flips:
    """Counts of the rows that only the new run gets right (`fixed`), and that only the old run does (`broken`)."""

    fixed: int = 0
    broken: int = 0

    @property
    def p_value(self) -> float:
        return paired_p_value(self.fixed, self.broken)

    def as_json(self) -> dict[str, float]:
        return {"fixed": self.fixed, "broken": self.broken, "p_value": self.p_value}


class Comparison:
    """Compares a new run's answers with an old run's, by a streaming merge join on `row_index`.

    Only a row's first sample is compared, since the test needs independent pairs. Both runs are judged by the new
    run's gold column, so labels may be added or corrected in between.
    """

    def __init__(self, new: Answers, old: Answers, judge: Judge | None) -> None:
        self.old_name, self._new, self._old = old.output.name, new, old
        self.before, self.after = Side(), Side()
        if judge is not None:
            self.before.accuracy = Accuracy(Judge(judge.column, old, judge.locale))
            self.after.accuracy = Accuracy(judge)
        self.rows = self.changed = 0
        self.other_inputs = 0
        """The number of rows left out because the two runs had different input cells at the same `row_index`."""
        self.flips: dict[Path, Flips] = {(): Flips()}
        self.changes = Counts[tuple[str, str]]()
        self.picks = {kind: Picks(SHOWN_ROWS) for kind in ("broken", "fixed", "changed")}
        self.old_answers: dict[Place, str] = {}
        """The old run's answer for each row that was picked as an example."""
        read = set(new.columns_of(new.cell_names)) & set(old.columns_of(old.cell_names))
        added = {job.prefix + name for job in (new.job, old.job) for name in job.steps if job.has_named_steps}
        self.columns = sorted(read - added - {f"{name}_info" for name in added} - {judge and judge.column})
        """The input columns that must be equal for two rows to be the same."""
        self._old_rows = (row for batch in old.batches(self.columns) for row in self._rows_of(batch))
        self._next = next(self._old_rows, None)

    def add(self, batch: AnswerBatch, golds: list[Any] | None) -> None:
        pairs = list(self._pairs(batch))
        self.rows += len(pairs)
        verdicts = []
        for number, side in enumerate((self.before, self.after)):
            rows = [pair[number] for pair in pairs]
            side.valid += sum(row.is_valid for row in rows)
            side.tokens += sum(row.tokens for row in rows)
            if side.accuracy is not None and golds is not None:
                cells = [golds[new.offset] for _, new in pairs]
                verdicts.append(side.accuracy.add(cells, [row.answer for row in rows], [row.is_valid for row in rows]))
        offsets: dict[str, list[int]] = {kind: [] for kind in self.picks}
        old_answers, changes = {}, []
        for number, (old, new) in enumerate(pairs):
            kind = "changed"
            if verdicts:
                was_right = {verdict.path: verdict.is_right for verdict in verdicts[0][number]}
                for path, _, _, _, is_right in verdicts[1][number]:
                    if was_right.get(path, is_right) != is_right and (flips := self._flips(path)):
                        flips.fixed += is_right
                        flips.broken += not is_right
                        kind = kind if path else "fixed" if is_right else "broken"
            if kind != "changed" or not self._is_same(old, new):
                changes.append((_shown(old), _shown(new)))
                offsets[kind].append(new.offset)
                old_answers[batch.place(new.offset)] = changes[-1][0]
        self.changed += len(changes)
        self.changes.add(changes)
        for kind, picks in self.picks.items():
            picks.offer(batch.place, batch.ranks, offsets[kind])
        old_answers |= self.old_answers
        self.old_answers = {place: old_answers[place] for picks in self.picks.values() for place in picks.places}

    def require_rows(self) -> None:
        if not self.rows:
            cause = f": their {self.columns[0]!r} differs at each row_index" if self.other_inputs else ""
            raise InputError(f"{self._new.output.name} and {self.old_name} have no row in common{cause}")

    @property
    def difference(self) -> Estimate | None:
        """The change in accuracy with its 95% interval, or None if no compared row has a gold value."""
        rows = self.after.accuracy.whole.rows if self.after.accuracy else 0
        is_judged = rows and self.before.accuracy and self.before.accuracy.whole.rows
        return paired_difference(self.flips[()].fixed, self.flips[()].broken, rows) if is_judged else None

    @property
    def verdict(self) -> str:
        """The result of the paired significance test: "better", "worse", or "chance" if it is not significant."""
        flips = self.flips[()]
        if flips.p_value >= SIGNIFICANCE:
            return "chance"
        return "better" if flips.fixed > flips.broken else "worse"

    def label_changes(self) -> list[tuple[str, float, float]]:
        """Return (label, old F1, new F1) for each label whose F1 changed, the largest change first."""
        if not (self.before.accuracy and self.after.accuracy and self.after.accuracy.main.is_of_labels):
            return []
        old, new = self.before.accuracy.main.labels, self.after.accuracy.main.labels
        moved = [(name, old[name].f1, new[name].f1) for name in new if name in old and old[name].f1 != new[name].f1]
        return sorted(moved, key=lambda change: -abs(change[2] - change[1]))

    def settings(self) -> dict[str, tuple[str | None, str | None]]:
        """Return the old and new value of each setting that differs, if both runs have a manifest."""
        if not (self._old.step.task and self._new.step.task):
            return {}
        old, new = (each.job.settings(each.step.name) for each in (self._old, self._new))
        return {name: (old.get(name), new.get(name)) for name in new | old if old.get(name) != new.get(name)}

    def as_json(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"compared_rows": self.rows, "changed": self.changed}
        details: dict[str, Any] = {
            "old": {"valid": self.before.valid, "tokens": self.before.tokens},
            "new": {"valid": self.after.valid, "tokens": self.after.tokens},
            "settings": {name: {"old": old, "new": new} for name, (old, new) in self.settings().items()},
            "changes": [
                {"old": old, "new": new, "rows": rows}
                for (old, new), rows in self.changes.counts.most_common(COMMONEST)
            ],
        }
        if self.before.accuracy and self.after.accuracy and (difference := self.difference):
            figures |= self.flips[()].as_json()
            details["old"] |= self.before.accuracy.main.as_json()
            details["new"] |= self.after.accuracy.main.as_json()
            details["difference"], details["interval"] = difference.value, [difference.low, difference.high]
            paths = self.after.accuracy.by_key()
            details["fields"] = {".".join(path): self.flips.get(path, Flips()).as_json() for path in paths}
        return figures | {"comparison": details}

    def _flips(self, path: Path) -> Flips | None:
        is_scored = self.after.accuracy is not None and path in self.after.accuracy.scores
        return self.flips.setdefault(path, Flips()) if is_scored else None

    def _is_same(self, old: _Row, new: _Row) -> bool:
        if old.is_valid != new.is_valid or old.answer == new.answer:
            return old.is_valid == new.is_valid
        before, after = aligned(old.answer, new.answer, self._new.parsed_type)
        return bool(before == after)

    def _pairs(self, batch: AnswerBatch) -> Iterator[tuple[_Row, _Row]]:
        for row in self._rows_of(batch):
            while self._next is not None and self._next.key < row.key:
                self._next = next(self._old_rows, None)
            if self._next is not None and self._next.key == row.key:
                if self._next.cells == row.cells:
                    yield self._next, row
                else:
                    self.other_inputs += 1

    def _rows_of(self, batch: AnswerBatch) -> Iterator[_Row]:
        keys = list(zip(batch.integers("row_index").tolist(), batch.integers("chunk_index").tolist(), strict=True))
        tokens = (batch.integers("num_input_tokens") + batch.integers("num_generated_tokens")).tolist()
        columns = [json_values(batch.inputs[name]) for name in self.columns]
        for at in np.flatnonzero(batch.integers("sample_index") == 0).tolist():
            cells = tuple(column[at] for column in columns)
            yield _Row(keys[at], at, cells, batch.valid[at], batch.answers[at], tokens[at])


def _shown(row: _Row) -> str:
    return label(row.answer) if row.is_valid else NOT_VALID
