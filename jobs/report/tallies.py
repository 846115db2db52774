"""Counters, distributions and samples that use bounded memory however many values they see."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_DISTINCT = 10_000
MAX_BINS = 4096

Key = TypeVar("Key", bound=Hashable)


class Counts(Generic[Key]):
    """A counter in bounded memory. Past MAX_DISTINCT values the rarest are dropped, and counts become lower bounds."""

    def __init__(self) -> None:
        self.counts: Counter[Key] = Counter()
        self.total = 0
        self.is_exact = True

    def add(self, keys: Sequence[Key]) -> None:
        self.counts.update(keys)
        self.total += len(keys)
        if len(self.counts) > MAX_DISTINCT:
            self.counts, self.is_exact = Counter(dict(self.counts.most_common(MAX_DISTINCT // 2))), False


class Spread:
    """A distribution of numbers in bounded memory. Past MAX_BINS distinct values, they are stored less precisely."""

    def __init__(self) -> None:
        self.values: NDArray[np.float64] = np.empty(0)
        """The distinct values seen, in ascending order."""
        self.counts: NDArray[np.int64] = np.empty(0, np.int64)
        self.count, self.min, self.max, self.mean = 0, math.inf, -math.inf, 0.0
        self.is_integral = True
        self._dropped_bits = 0

    def add(self, numbers: ArrayLike) -> None:
        new = np.asarray(numbers, np.float64)
        if not len(new):
            return
        self.count += len(new)
        self.mean = self.mean * (1 - len(new) / self.count) + float((new / self.count).sum())
        self.min, self.max = min(self.min, float(new.min())), max(self.max, float(new.max()))
        self.is_integral &= bool((new == np.floor(new)).all())
        values, counts = np.concatenate([self.values, new]), np.concatenate([self.counts, np.ones(len(new))])
        while True:
            coarse = (values.view(np.int64) >> self._dropped_bits << self._dropped_bits).view(np.float64)
            values, bins = np.unique(coarse, return_inverse=True)
            counts = np.bincount(bins, counts)
            if len(values) <= MAX_BINS:
                break
            self._dropped_bits += 1
        self.values, self.counts = values.clip(self.min, self.max), counts.astype(np.int64)

    def quantile(self, share: float) -> float:
        return float(self.values[np.searchsorted(self.counts.cumsum(), share * self.count)])

    def as_json(self) -> dict[str, float] | None:
        if not self.count:
            return None
        points = {"min": self.min, "median": self.quantile(0.5), "p95": self.quantile(0.95), "max": self.max}
        return {name: int(point) if self.is_integral else point for name, point in points.items()} | {"mean": self.mean}


class Place(NamedTuple):
    """The location of an output row: its file's name and its position in that file."""

    part: str
    position: int


class Picks:
    """Keeps the locations of the `count` lowest-ranked rows among all that are offered, to show as examples."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._best: list[tuple[float, Place]] = []

    def offer(self, place: Callable[[int], Place], ranks: NDArray[np.float64], among: Iterable[int]) -> None:
        """Consider the rows of a batch at the offsets `among`. `place` maps an offset to the row's location."""
        offsets = np.fromiter(among, np.int64)
        lowest = offsets[np.argsort(ranks[offsets], kind="stable")[: self._count]].tolist()
        new = [(float(ranks[offset]), place(offset)) for offset in lowest]
        self._best = heapq.nsmallest(self._count, self._best + new)

    @property
    def places(self) -> list[Place]:
        return [place for _, place in self._best]


def shuffled_ranks(numbers: NDArray[np.int64]) -> NDArray[np.float64]:
    """Hash row numbers to pseudo-random ranks with SplitMix64, so two runs sample the same rows however sharded."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(bits ^ (bits >> np.uint64(31)), np.float64)
