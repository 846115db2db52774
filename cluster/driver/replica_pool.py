"""The pool of replicas: it starts them, replaces those that die, and drains those that are not needed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine
from typing import Any, Protocol

import msgspec
import ray
from ray.exceptions import RayError, RayTaskError

from ...params import wire
from ...params.config import EngineConfig
from ..runtime import connection, placement
from .policy import Policy
from .replica import Replica

STARTS_PER_REPLICA = 3


class Owner(Protocol):
    """What the pool needs of the dispatcher."""

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...
    def notify(self, notice: wire.Notice) -> None: ...
    def on_ready(self, vocabulary: bytes) -> None: ...
    def on_report(self, replica: Replica, report: wire.Report) -> None: ...
    def on_death(self, replica: Replica, cause: str, preempted: bool) -> None: ...
    def on_failure(self, error: Exception) -> None: ...


class ReplicaPool:
    def __init__(
        self, owner: Owner, config: EngineConfig, policy: Policy, pickled_factory: bytes, log_level: int
    ) -> None:
        self._owner = owner
        self._config = config
        self._policy = policy
        self._pickled_factory = pickled_factory
        self._log_level = log_level
        self._lives: dict[Replica, asyncio.Task[None]] = {}
        self._vocabulary: bytes | None = None
        self._target = 0
        self._most_ready = 0
        self._failed_starts = 0
        self._has_given_up = False
        self._past: Counter[str] = Counter()
        self._foreign_cpus = ray.cluster_resources().get("CPU", 0) - ray.available_resources().get("CPU", 0)

    def __len__(self) -> int:
        return len(self._lives)

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self._lives if replica.ready]

    def totals(self) -> Counter[str]:
        """The counters of all replicas, past and present."""
        return sum(map(_counters, self._lives), self._past)

    def resize(self, target: int) -> None:
        self._target = target
        if len(self) < target and not self._has_given_up:
            self._grow(target)
        by_worth = sorted(self._lives, key=lambda replica: (not replica.ready, replica.draining, -len(replica.tickets)))
        for index, replica in enumerate(by_worth):
            replica.draining = index >= target
            if replica.draining and not replica.tickets:
                self._lives[replica].cancel()
                self._remove(replica)

    def allow_starts(self) -> None:
        """A pool that has given up tries again once nothing is ready."""
        if self._has_given_up and not self.ready:
            self._failed_starts, self._has_given_up = 0, False

    def clear(self) -> None:
        for replica, life in list(self._lives.items()):
            life.cancel()
            self._remove(replica)

    def _grow(self, target: int) -> None:
        capacity = placement.Capacity.of_cluster()
        while len(self) < target:
            taken = self._foreign_cpus + sum(replica.bundle.get("CPU", 0) for replica in self._lives)
            if (bundle := placement.reservation(self._config, capacity, len(self), taken)) is None:
                return
            replica = Replica(self._config, bundle, self._policy.worker_mask_bytes, self._log_level)
            self._lives[replica] = self._owner.spawn(self._live(replica))

    def _remove(self, replica: Replica) -> None:
        del self._lives[replica]
        self._past += _counters(replica)
        replica.release()

    async def _live(self, replica: Replica) -> None:
        try:
            if problem := await self._place(replica):
                self._give_up(ValueError(problem))
                return
            await replica.start(self._pickled_factory)
            self._vocabulary = self._vocabulary or await replica.vocabulary()
        except RayError as error:
            self._remove(replica)
            self._on_failed_start(error)
            return
        replica.ready = True
        self._failed_starts = 0
        self._most_ready = max(self._most_ready, len(self.ready))
        self._owner.on_ready(self._vocabulary)
        patience = self._policy.hang_seconds
        try:
            await replica.serve(self._owner.on_report, patience)
        except RayError as error:
            self._on_death(replica, connection.cause_of(error), getattr(error, "preempted", False))
        except TimeoutError:
            self._on_death(replica, f"its process has not answered in {patience:g} seconds", preempted=False)

    def _on_death(self, replica: Replica, cause: str, preempted: bool) -> None:
        self._remove(replica)
        self.allow_starts()
        self._owner.on_death(replica, cause, preempted)

    async def _place(self, replica: Replica) -> str | None:
        """Waits for room, or says why there will be none."""
        placed, has_warned = replica.place(), False
        while not (await asyncio.wait([placed], timeout=self._policy.placement_seconds))[0]:
            needed = 1 if self._has_started else max(self._config.replica_range[0], 1)
            if replica not in list(self._lives)[:needed] or len(self.ready) >= needed or replica.is_placed():
                continue
            if not self._has_started and (problem := self._why_no_room(replica)):
                return problem
            if not has_warned:
                wanted = " and ".join(f"{count:g} {name}(s)" for name, count in replica.bundle.items())
                self._owner.notify((logging.WARNING, f"waiting for a node with {wanted} free"))
                has_warned = True
        replica.pid, replica.node_id = placed.result()
        return None

    def _why_no_room(self, replica: Replica) -> str | None:
        capacity = placement.Capacity.of_cluster()
        if capacity.private:
            return f"too few of this machine's {capacity.gpus} GPU(s) are free; shut the other LLM down first"
        if placement.is_refused_by_autoscaler(replica.id) and (problem := placement.shortage(self._config, capacity)):
            return f"the autoscaler has no further node to offer, and {problem}"
        return None

    @property
    def _has_started(self) -> bool:
        """Whether the minimum of replicas has ever been ready."""
        return self._most_ready >= max(self._config.replica_range[0], 1)

    def _on_failed_start(self, error: RayError) -> None:
        if not getattr(error, "preempted", False):
            self._failed_starts += 1
        # An engine that refuses to start, where none ever has, would only refuse again.
        is_hopeless = isinstance(error, RayTaskError) and not self._most_ready
        if is_hopeless or self._failed_starts >= STARTS_PER_REPLICA * max(self._target, 1):
            cause = connection.cause_of(error)
            is_bad_argument = isinstance(error, RayTaskError) and isinstance(error.cause, ValueError)
            self._give_up(ValueError(cause) if is_bad_argument else RuntimeError(f"a replica cannot start: {cause}"))

    def _give_up(self, error: Exception) -> None:
        self._has_given_up = True
        if self.ready and self._has_started:
            self._owner.notify((logging.WARNING, f"going on with {len(self.ready)} replica(s): {error}"))
        else:
            self.clear()
            self._owner.on_failure(error)


def _counters(replica: Replica) -> Counter[str]:
    return Counter(masks_shipped=replica.masks_shipped, **msgspec.structs.asdict(replica.counts))
