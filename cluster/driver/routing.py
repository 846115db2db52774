"""The queue of requests that are ready to run, and the choice of a replica for each."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Iterable

from .affinity import AffinityQueue
from .replica import Replica
from .requests import PendingRequest

MAX_TRACKED_PREFIXES = 2**16


class Router:
    """Assigns queued requests to replicas.

    Load decides how many requests a replica gets. Shared images, prompt prefixes and grammars decide which ones.
    """

    def __init__(self, max_running: int, straggler_seconds: float, attached_bytes: int) -> None:
        self._window = 2 * max_running
        self._straggler_seconds = straggler_seconds
        self._queue: deque[PendingRequest] = deque()
        self._attached = AffinityQueue(self._window, attached_bytes)
        self._suspects: deque[PendingRequest] = deque()
        self._prefix_owners: dict[int, Replica] = {}

    def add(self, requests: Iterable[PendingRequest]) -> None:
        for request in requests:
            (self._attached if request.is_bulky else self._queue).append(request)

    def requeue(self, requests: list[PendingRequest]) -> None:
        for request in reversed(requests):
            queue = self._attached if request.is_bulky else self._queue
            (self._suspects if _is_suspect(request) else queue).appendleft(request)

    def drop_done(self) -> None:
        self._queue = deque(request for request in self._queue if not request.done)
        self._attached.drop_done()
        self._suspects = deque(request for request in self._suspects if not request.done)

    def dispatch(self, replicas: list[Replica]) -> None:
        available = [replica for replica in replicas if not replica.draining and not _holds_suspects(replica)]
        if self._suspects and available:
            self._isolate(available.pop(0))
        # The queue that has waited longer goes first, so that neither starves the other.
        if (first := self._attached.first) and not (self._queue and self._queue[0].id < first.id):
            self._attached.dispatch(available)
        self._refill(available, remember=len(replicas) > 1)
        self._attached.dispatch(available)
        for replica in available:
            if not replica.requests:
                self._hedge(replica, replicas)

    def _refill(self, available: list[Replica], remember: bool) -> None:
        # Refill in large batches, so that neighbours in the queue stay together and few messages are sent.
        available = [replica for replica in available if len(replica.requests) <= self._window * 3 // 4]
        count = min(len(self._queue), sum(self._window - len(replica.requests) for replica in available))
        if count:
            requests = _group_by_prefix([self._queue.popleft() for _ in range(count)])
            for replica, batch in self._split(requests, available, remember).items():
                replica.assign(batch)

    def _isolate(self, replica: Replica) -> None:
        """Give an idle replica only a small batch of the requests suspected of crashing workers."""
        if not replica.requests:
            batch = [self._suspects.popleft()]
            while self._suspects and len(batch) < min(batch[0].max_batch_size, self._suspects[0].max_batch_size):
                batch.append(self._suspects.popleft())
            replica.assign(batch)

    def _split(
        self, requests: list[PendingRequest], available: list[Replica], remember: bool
    ) -> dict[Replica, list[PendingRequest]]:
        if not remember:
            return {available[0]: requests}
        if len(self._prefix_owners) > MAX_TRACKED_PREFIXES:
            self._prefix_owners.clear()
        quotas = _even_quotas(available, len(requests))
        batches: dict[Replica, list[PendingRequest]] = {replica: [] for replica in quotas}
        for request in requests:
            replica = self._choose(request, quotas)
            batches[replica].append(request)
            self._prefix_owners.update(dict.fromkeys(request.prefixes, replica))
            quotas[replica] -= 1
            if not quotas[replica]:
                del quotas[replica]
        return batches

    def _choose(self, request: PendingRequest, quotas: dict[Replica, int]) -> Replica:
        for prefix in reversed(request.prefixes):
            if (owner := self._prefix_owners.get(prefix)) is not None and owner in quotas:
                return owner
        key = request.params.constraint_key
        return max(quotas, key=lambda replica: (key in replica.grammars, quotas[replica]))

    def _hedge(self, idle: Replica, replicas: list[Replica]) -> None:
        """Copy the later half of a slow replica's overdue requests to an idle one. The first result wins."""
        overdue_before = time.monotonic() - max(self._straggler_seconds, 1.5 * idle.latency)
        for slow in sorted(replicas, key=lambda replica: -len(replica.requests)):
            overdue = itertools.takewhile(lambda request: request.assigned_at < overdue_before, slow.requests.values())
            movable = [request for request in overdue if _can_hedge(request)]
            if movable:
                idle.assign(movable[len(movable) // 2 :])
                return


def _is_suspect(request: PendingRequest) -> bool:
    return request.deaths > 1


def _holds_suspects(replica: Replica) -> bool:
    return any(map(_is_suspect, itertools.islice(replica.requests.values(), 1)))


def _can_hedge(request: PendingRequest) -> bool:
    return len(request.replicas) == 1 and not request.has_streamed and not _is_suspect(request)


def _group_by_prefix(requests: list[PendingRequest]) -> list[PendingRequest]:
    """Reorder requests so that those with a common prefix are adjacent, in order of first appearance."""
    first_seen: dict[int, int] = {}
    return sorted(requests, key=lambda request: [first_seen.setdefault(p, len(first_seen)) for p in request.prefixes])


def _even_quotas(replicas: list[Replica], count: int) -> dict[Replica, int]:
    """Return how many of `count` new requests each replica should get, to make their loads as even as possible."""
    loads = sorted((len(replica.requests), index) for index, replica in enumerate(replicas))
    quotas = dict.fromkeys(replicas, 0)
    for _ in range(count):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + 1, index))
        quotas[replicas[index]] += 1
    return {replica: quota for replica, quota in quotas.items() if quota}
