"""The queue of requests that are ready to run, and the choice of a replica for each."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Iterable

from .replica import Replica
from .requests import Ticket

REMEMBERED_PREFIXES = 2**16


class Router:
    """Load decides how many requests a replica gets. Prefix and grammar decide which."""

    def __init__(self, max_num_seqs: int, straggler_seconds: float) -> None:
        self._window = 2 * max_num_seqs
        self._straggler_seconds = straggler_seconds
        self._queue: deque[Ticket] = deque()
        self._suspects: deque[Ticket] = deque()
        self._homes: dict[int, Replica] = {}

    def add(self, tickets: Iterable[Ticket]) -> None:
        self._queue.extend(tickets)

    def add_again(self, tickets: list[Ticket]) -> None:
        for ticket in reversed(tickets):
            (self._suspects if _is_suspect(ticket) else self._queue).appendleft(ticket)

    def drop_done(self) -> None:
        self._queue = deque(ticket for ticket in self._queue if not ticket.done)
        self._suspects = deque(ticket for ticket in self._suspects if not ticket.done)

    def dispatch(self, replicas: list[Replica]) -> None:
        takers = [replica for replica in replicas if not replica.draining and not _holds_suspects(replica)]
        if self._suspects and takers:
            self._isolate(takers.pop(0))
        # Refills are big, so that neighbours in the queue stay together and the messages are few.
        takers = [replica for replica in takers if len(replica.tickets) <= self._window * 3 // 4]
        count = min(len(self._queue), sum(self._window - len(replica.tickets) for replica in takers))
        if count:
            tickets = _sharers_together([self._queue.popleft() for _ in range(count)])
            for replica, batch in self._split(tickets, takers, remember=len(replicas) > 1).items():
                replica.assign(batch)
        for replica in takers:
            if not replica.tickets:
                self._relieve(replica, replicas)

    def _isolate(self, replica: Replica) -> None:
        """Runs a few suspects with nothing else, once the replica has finished what it holds."""
        if not replica.tickets:
            batch = [self._suspects.popleft()]
            while self._suspects and len(batch) < min(batch[0].company, self._suspects[0].company):
                batch.append(self._suspects.popleft())
            replica.assign(batch)

    def _split(self, tickets: list[Ticket], takers: list[Replica], remember: bool) -> dict[Replica, list[Ticket]]:
        if not remember:
            return {takers[0]: tickets}
        if len(self._homes) > REMEMBERED_PREFIXES:
            self._homes.clear()
        quotas = _even_quotas(takers, len(tickets))
        batches: dict[Replica, list[Ticket]] = {replica: [] for replica in quotas}
        for ticket in tickets:
            replica = self._choose(ticket, quotas)
            batches[replica].append(ticket)
            self._homes.update(dict.fromkeys(ticket.prefixes, replica))
            quotas[replica] -= 1
            if not quotas[replica]:
                del quotas[replica]
        return batches

    def _choose(self, ticket: Ticket, quotas: dict[Replica, int]) -> Replica:
        for prefix in reversed(ticket.prefixes):
            if (home := self._homes.get(prefix)) is not None and home in quotas:
                return home
        key = ticket.params.constraint_key
        return max(quotas, key=lambda replica: (key in replica.grammars, quotas[replica]))

    def _relieve(self, idle: Replica, replicas: list[Replica]) -> None:
        """Copies the later half of a slow replica's requests. The first result counts, and the other is aborted."""
        overdue_before = time.monotonic() - max(self._straggler_seconds, 1.5 * idle.turnaround)
        for slow in sorted(replicas, key=lambda replica: -len(replica.tickets)):
            overdue = itertools.takewhile(lambda ticket: ticket.assigned_at < overdue_before, slow.tickets.values())
            movable = [ticket for ticket in overdue if _can_copy(ticket)]
            if movable:
                idle.assign(movable[len(movable) // 2 :])
                return


def _is_suspect(ticket: Ticket) -> bool:
    return ticket.deaths > 1


def _holds_suspects(replica: Replica) -> bool:
    return any(map(_is_suspect, itertools.islice(replica.tickets.values(), 1)))


def _can_copy(ticket: Ticket) -> bool:
    return len(ticket.holders) == 1 and not ticket.has_streamed and not _is_suspect(ticket)


def _sharers_together(tickets: list[Ticket]) -> list[Ticket]:
    """Moves each request up to the first one that shares its prefix."""
    first_seen: dict[int, int] = {}
    return sorted(tickets, key=lambda ticket: [first_seen.setdefault(p, len(first_seen)) for p in ticket.prefixes])


def _even_quotas(replicas: list[Replica], count: int) -> dict[Replica, int]:
    """How to hand out `count` requests so that the loads end up as even as they can."""
    loads = sorted((len(replica.tickets), index) for index, replica in enumerate(replicas))
    quotas = dict.fromkeys(replicas, 0)
    for _ in range(count):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + 1, index))
        quotas[replicas[index]] += 1
    return {replica: quota for replica, quota in quotas.items() if quota}
