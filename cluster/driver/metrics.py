"""Exports the counters of `stats()` as Ray metrics, which Prometheus scrapes from each node."""

import msgspec
from ray.util.metrics import Counter, Gauge

from ...params.outputs import Stats

COUNTERS = [field.name for field in msgspec.structs.fields(Stats) if field.type is int]


class Metrics:
    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        self._counters = {name: Counter(f"rayform_{name}", name.replace("_", " "), ("model",)) for name in COUNTERS}
        self._replicas = Gauge("rayform_replicas", "replicas that are ready", ("model",))
        self._backlog = Gauge("rayform_backlog", "requests that wait or run", ("model",))
        self._last = Stats()

    def record(self, stats: Stats, backlog: int) -> None:
        for name, counter in self._counters.items():
            if (increase := getattr(stats, name) - getattr(self._last, name)) > 0:
                counter.inc(increase, self._tags)
        self._replicas.set(len(stats.replicas), self._tags)
        self._backlog.set(backlog, self._tags)
        self._last = stats
