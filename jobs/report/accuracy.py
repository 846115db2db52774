"""Answers held against a gold column. A row that is not valid is wrong, and one with no gold value is left out."""

import math
from collections import Counter
from typing import Any, NamedTuple

import pyarrow as pa

from .distributions import MAX_DEPTH, MAX_FIELDS
from .tallies import Counts
from .values import as_answered, decoded, label

Path = tuple[str, ...]


class Verdict(NamedTuple):
    path: Path
    """The keys that lead to the values. The whole answer has none."""
    gold: Any
    answer: Any
    is_right: bool


class Judge:
    """It knows how a cell of the gold column corresponds to an answer."""

    def __init__(self, column: str, parsed: pa.DataType, *, is_json: bool) -> None:
        self.column, self._is_json = column, is_json
        self._is_map = pa.types.is_map(parsed)
        self.keys = [field.name for field in parsed] if pa.types.is_struct(parsed) else []
        """Those that the schema gives the answer."""
        self._own_key = column if column in self.keys else self.keys[0] if len(self.keys) == 1 else None

    def verdicts(self, cell: Any, answer: Any, is_valid: bool) -> list[Verdict]:
        """That on the whole answer, and then one for each key of the gold value. A row with no gold value has none."""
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
        if isinstance(gold, dict) and isinstance(answer, dict) and not self._is_map:
            answer = {key: answer.get(key) for key in gold}  # Nobody labels a field such as `reasoning`.
        verdicts: list[Verdict] = []
        _compare((), as_answered(gold, answer) if is_valid else gold, answer, is_valid, verdicts)
        return verdicts


def _compare(path: Path, gold: Any, answer: Any, is_valid: bool, verdicts: list[Verdict]) -> None:
    verdicts.append(Verdict(path, gold, answer, is_valid and gold == answer))
    if isinstance(gold, dict) and len(path) < MAX_DEPTH:
        is_object = is_valid and isinstance(answer, dict)
        for key, item in gold.items():
            _compare((*path, key), item, answer.get(key) if is_object else None, is_object, verdicts)


class Score:
    """Of the whole answers, or of one key."""

    def __init__(self) -> None:
        self.rows = self.right = 0
        self.nearly_right = 0
        """Wrong only in case or spacing."""
        self.pairs: Counts[tuple[str, str | None]] = Counts()
        """The labels of the gold value and of the answer, which is None where the row is not valid. No objects."""

    @property
    def accuracy(self) -> float:
        return self.right / self.rows

    def mistakes(self) -> list[tuple[str, str, int]]:
        """Those of the valid rows, the commonest first."""
        pairs = self.pairs.counts.most_common()
        return [(gold, answer, count) for (gold, answer), count in pairs if answer is not None and answer != gold]

    def gold_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for (gold, _), count in self.pairs.counts.items():
            counts[gold] += count
        return counts

    @property
    def is_of_labels(self) -> bool:
        """Whether the gold values repeat, as classes do and names do not."""
        return self.pairs.is_exact and self.pairs.total == self.rows >= 2 * len(self.gold_counts())


class Accuracy:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.scores: dict[Path, Score] = {(): Score()}
        self.whole = self.scores[()]

    def add(self, cells: list[Any], answers: list[Any], valid: list[bool]) -> list[bool | None]:
        """Whether each row is right, or None if it has no gold value."""
        outcomes: list[bool | None] = []
        pairs: dict[Path, list[tuple[str, str | None]]] = {}
        for cell, answer, is_valid in zip(cells, answers, valid, strict=True):
            verdicts = self.judge.verdicts(cell, answer, is_valid)
            outcomes.append(verdicts[0].is_right if verdicts else None)
            for path, gold, given, is_right in verdicts:
                if path not in self.scores and len(self.scores) <= MAX_FIELDS:
                    self.scores[path] = Score()
                if (score := self.scores.get(path)) is None:
                    continue
                score.rows += 1
                score.right += is_right
                if not is_right and isinstance(gold, str) and isinstance(given, str):
                    score.nearly_right += gold.casefold().split() == given.casefold().split()
                if not isinstance(gold, dict):
                    expected = label(gold)
                    found = expected if is_right else label(given) if is_valid else None
                    pairs.setdefault(path, []).append((expected, found))
        for path, new in pairs.items():
            self.scores[path].pairs.add(new)
        return outcomes

    def by_key(self) -> dict[Path, Score]:
        """Each key is followed by those inside it."""
        keys = [(key,) for key in self.judge.keys]
        order = {path: number for number, path in enumerate(dict.fromkeys([*keys, *self.scores]))}
        paths = sorted(self.scores, key=lambda path: [order[path[: depth + 1]] for depth in range(len(path))])
        return {path: self.scores[path] for path in paths if path}

    def unknown_keys(self) -> list[str]:
        """Those of the gold values that the schema lacks."""
        keys = self.judge.keys
        return [path[0] for path in self.scores if keys and len(path) == 1 and path[0] not in keys]


def wilson_interval(share: float, trials: int) -> tuple[float, float]:
    """At 95%."""
    weight = 1.96**2 / trials
    centre, radius = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (centre - radius) / (1 + weight)), min(1.0, (centre + radius) / (1 + weight))
