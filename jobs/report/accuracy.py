"""Scores answers against a gold column. An invalid answer counts as wrong; a row with no gold value is skipped."""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from ..sources.cells import without_nulls
from .answers import Answers
from .distributions import MAX_DEPTH, MAX_FIELDS
from .metrics import Estimate, LabelCounts, LabelMetrics, item_metrics, proportion
from .tallies import Counts
from .values import Unread, aligned, decoded, label

MIN_ROWS_FOR_BASELINE = 20
LOPSIDED = 0.8

Path = tuple[str, ...]


class Verdict(NamedTuple):
    path: Path
    """The keys that lead to the compared field, or () for the whole answer."""
    gold: Any
    answer: Any
    is_valid: bool
    is_right: bool


class Judge:
    """Compares a step's answers with the cells of the gold column, as a whole and field by field."""

    def __init__(self, column: str, answers: Answers, locale: str | None) -> None:
        self.column, self.locale, self._is_json = column, locale, answers.step.may_be_json
        self.parsed = parsed = answers.parsed_type
        self.keys = [field.name for field in parsed] if pa.types.is_struct(parsed) else []
        """The top-level keys of the answer's schema, or [] if the answer is not an object."""
        self._own_key = column if column in self.keys else self.keys[0] if len(self.keys) == 1 else None

    def verdicts(self, cell: Any, answer: Any, is_valid: bool) -> list[Verdict]:
        """Compare an answer with its gold cell. Return a verdict on the whole, then on each gold key; [] if no gold."""
        try:
            return self._verdicts(cell, answer, is_valid)
        except RecursionError:
            return []

    def _verdicts(self, gold: Any, answer: Any, is_valid: bool) -> list[Verdict]:
        if gold is None or (isinstance(gold, str) and not gold.strip()):
            return []
        if self._is_json and isinstance(gold, str) and gold.lstrip().startswith("{" if self.keys else ("{", '"')):
            gold = decoded(gold)
        if self._own_key is not None and not (isinstance(gold, dict) and gold.keys() & self.keys):
            gold = {self._own_key: gold}
        if self.keys and not (isinstance(gold, dict) and gold):
            return []
        if isinstance(gold, dict) and isinstance(answer, dict) and not pa.types.is_map(self.parsed):
            answer = {key: answer.get(key) for key in gold}  # Nobody labels a field such as `reasoning`.
        verdicts: list[Verdict] = []
        _compare((), *aligned(gold, answer, self.parsed, self.locale), is_valid, verdicts)
        return verdicts


def _compare(path: Path, gold: Any, answer: Any, is_valid: bool, verdicts: list[Verdict]) -> None:
    verdicts.append(Verdict(path, gold, answer, is_valid, is_valid and gold == answer))
    if isinstance(gold, dict) and len(path) < MAX_DEPTH:
        is_object = is_valid and isinstance(answer, dict)
        for key, item in gold.items():
            _compare((*path, key), item, answer.get(key) if is_object else None, is_object, verdicts)


class Score:
    """Accumulates accuracy and per-label metrics for whole answers or one field. Read it only after the last `add`."""

    def __init__(self) -> None:
        self.rows = self.right = 0
        self.nearly_right = 0
        """The number of answers that are wrong only in letter case or spacing."""
        self.unread = Counts[str]()
        self.golds = Counts[str]()
        self.pairs = Counts[tuple[str, str | None]]()
        """Counts of (gold label, answer label) pairs, with None for an invalid answer. Gold objects are left out."""
        self.independent = 1.0
        """The share of rows that confidence intervals treat as independent. It is below 1 if input rows gave
        several.
        """
        self.has_choices = False
        """Whether the constraint lists the possible values."""
        self._scalars, self._items = LabelCounts(), LabelCounts()
        self._arrays = Counts[tuple[int, int, int]]()

    def add(self, verdicts: list[Verdict]) -> None:
        golds = [label(verdict.gold) for verdict in verdicts]
        pairs, arrays = [], []
        for expected, (_, gold, answer, is_valid, is_right) in zip(golds, verdicts, strict=True):
            self.right += is_right
            if not is_right and isinstance(gold, str) and isinstance(answer, str):
                self.nearly_right += gold.casefold().split() == answer.casefold().split()
            if not isinstance(gold, dict):
                pairs.append((expected, expected if is_right else label(answer) if is_valid else None))
            if isinstance(gold, list) or isinstance(answer, list):
                wanted, given = _items(gold), _items(answer)
                arrays.append((list((Counter(wanted) & Counter(given)).elements()), wanted, given))
        self.rows += len(verdicts)
        self.golds.add(golds)
        self.unread.add([label(verdict.gold) for verdict in verdicts if isinstance(verdict.gold, Unread)])
        self.pairs.add(pairs)
        self._scalars.gold.add([gold for gold, _ in pairs])
        self._scalars.answered.add([answer for _, answer in pairs if answer is not None])
        self._scalars.right.add([gold for gold, answer in pairs if gold == answer])
        self._arrays.add([(len(right), len(wanted), len(given)) for right, wanted, given in arrays])
        for number, counts in enumerate((self._items.right, self._items.gold, self._items.answered)):
            counts.add([item for array in arrays for item in array[number]])

    @property
    def accuracy(self) -> float:
        return self.right / self.rows

    @property
    def commonest_gold(self) -> str:
        return min(self.golds.counts, key=lambda name: (-self.golds.counts[name], name))

    @property
    def baseline(self) -> float:
        """The accuracy of always answering the commonest gold value."""
        return max(self.golds.counts.values()) / self.rows

    @property
    def fails_baseline(self) -> bool:
        repeats = self.has_choices or (self.golds.is_exact and self.rows >= 2 * len(self.golds.counts))
        return repeats and self.rows >= MIN_ROWS_FOR_BASELINE and self.accuracy <= self.baseline and self.accuracy < 1

    @property
    def is_rightly_lopsided(self) -> bool:
        """Whether one gold value dominates and the answers still beat the baseline, so skewed answers are correct."""
        return self.baseline >= LOPSIDED and (self.accuracy > self.baseline or self.accuracy == 1)

    @property
    def is_of_arrays(self) -> bool:
        return self._arrays.total > 0

    @property
    def is_of_labels(self) -> bool:
        """Whether the gold values, or their items, are class labels: the schema lists them, or they often repeat."""
        gold = self._label_counts.gold
        return bool(self.labels) and (self.has_choices or gold.total >= 2 * len(gold.counts))

    @property
    def has_matrix(self) -> bool:
        return self.is_of_labels and not self.is_of_arrays and self.pairs.is_exact

    @cached_property
    def labels(self) -> dict[str, LabelMetrics]:
        """Each label's precision, recall and F1. For arrays the items are the labels. It is empty for objects."""
        return self._label_counts.metrics() if self.pairs.total == self.rows else {}

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The headline metrics with their 95% intervals, keyed by their names in the JSON report."""
        trials = self.rows * self.independent
        estimates = {"accuracy": proportion(self.accuracy, trials), "baseline": proportion(self.baseline, trials)}
        mistakes = {} if self.is_of_arrays else {(gold, answer): count for gold, answer, count in self.mistakes()}
        if self.labels and (macro_f1 := self._label_counts.macro_f1(mistakes, self.independent)):
            estimates["macro_f1"] = macro_f1
        return estimates | (item_metrics(self._arrays.counts, self.independent) if self.is_of_arrays else {})

    def weakest_labels(self) -> list[tuple[str, LabelMetrics]]:
        """Return each label with its metrics, sorted by how many of its gold rows were missed, most first."""
        return sorted(self.labels.items(), key=lambda pair: -round(pair[1].support * (1 - pair[1].recall)))

    def mistakes(self) -> list[tuple[str, str, int]]:
        """Return the gold value, answer and count of each mistake in a valid row, the commonest first."""
        pairs = sorted(self.pairs.counts.items(), key=lambda pair: (-pair[1], pair[0][0], pair[0][1] or ""))
        return [(gold, answer, count) for (gold, answer), count in pairs if answer is not None and answer != gold]

    def as_json(self) -> dict[str, Any]:
        return {
            "macro_f1": None,
            **{name: estimate.value for name, estimate in self.estimates.items()},
            "intervals": {name: [estimate.low, estimate.high] for name, estimate in self.estimates.items()},
            "labels": {name: metrics._asdict() for name, metrics in self.labels.items()},
        }

    @property
    def _label_counts(self) -> LabelCounts:
        return self._items if self.is_of_arrays else self._scalars


def _items(value: Any) -> list[str]:
    return [label(without_nulls(item)) for item in value] if isinstance(value, list) else []


class Accuracy:
    """A `Score` for the whole answers, and one for each key of the gold values."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.scores: dict[Path, Score] = {(): Score()}
        self.whole = self.scores[()]

    def add(self, cells: list[Any], answers: list[Any], valid: list[bool]) -> list[list[Verdict]]:
        """Compare rows' answers with their gold `cells`, add them to the scores, and return each row's verdicts."""
        rows = [self.judge.verdicts(*row) for row in zip(cells, answers, valid, strict=True)]
        by_path: dict[Path, list[Verdict]] = {}
        for verdicts in rows:
            for verdict in verdicts:
                by_path.setdefault(verdict.path, []).append(verdict)
        for path, verdicts in by_path.items():
            if path not in self.scores and len(self.scores) <= MAX_FIELDS:
                self.scores[path] = Score()
            if path in self.scores:
                self.scores[path].add(verdicts)
        return rows

    @property
    def main(self) -> Score:
        """The score for the headline metrics: that of the only gold key if there is just one, else the whole
        answer's.
        """
        return list(self.scores.values())[-1] if len(self.scores) == 2 and self.judge.keys else self.whole

    def by_key(self) -> dict[Path, Score]:
        """Return each field's score by path, in the schema's order, with nested fields after their parent."""
        keys = [(key,) for key in self.judge.keys]
        order = {path: number for number, path in enumerate(dict.fromkeys([*keys, *self.scores]))}
        paths = sorted(self.scores, key=lambda path: [order[path[: depth + 1]] for depth in range(len(path))])
        return {path: self.scores[path] for path in paths if path}

    def unknown_keys(self) -> list[str]:
        """Return the keys of the gold values that the schema lacks."""
        keys = self.judge.keys
        return [path[0] for path in self.scores if keys and len(path) == 1 and path[0] not in keys]
