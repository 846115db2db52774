"""Decides how many replicas the backlog of requests needs."""

import math

from ...params.config import EngineConfig
from .policy import Policy

# However slow the requests are, an extra replica does not speed up fewer than this many.
MIN_REQUESTS_PER_REPLICA = 8


class Scaler:
    """Computes the target number of replicas. It scales up at once, and down only after `shrink_seconds`."""

    def __init__(self, config: EngineConfig, policy: Policy) -> None:
        self._least, self._most = config.replica_range
        self._batch = config.max_num_seqs
        self._policy = policy
        self._wanted_at: dict[int, float] = {}
        self._settled_at = 0.0

    def target(self, now: float, backlog: int, oldest_arrival: float, replicas: int, ready: int) -> int:
        if ready < replicas:
            self._settled_at = now
        wanted = math.ceil(backlog / self._batch)
        if now - oldest_arrival > self._policy.grow_seconds:
            # The requests are slow rather than many. Let the newest replicas take effect before doubling again.
            factor = 2 if now - self._settled_at > self._policy.grow_seconds else 1
            wanted = max(wanted, min(factor * replicas, math.ceil(backlog / MIN_REQUESTS_PER_REPLICA)))
        self._wanted_at[min(max(wanted, self._least), self._most)] = now
        return max(count for count, at in self._wanted_at.items() if now - at <= self._policy.shrink_seconds)
