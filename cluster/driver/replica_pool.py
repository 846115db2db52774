"""The pool of replicas: it starts them, replaces those that die, and drains those that are not needed."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any, Protocol

import msgspec
import ray
from ray.exceptions import RayError, RayTaskError

from ...actors.engine.models.identity import ModelIdentity
from ...params import wire
from ...params.config import EngineConfig
from ...params.errors import InputError, RunError
from ..runtime import connection, placement, ray_internals
from .policy import Policy
from .replica import Replica
from .startup import EngineRecipe, ModelMismatch, Starter

STARTS_PER_REPLICA = 3


class Listener(Protocol):
    """The dispatcher's callbacks, through which the pool reports its replicas' starts, outputs and failures."""

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...
    def notify(self, notice: wire.Notice) -> None: ...
    def on_ready(self, identity: ModelIdentity, vocabulary: bytes) -> None: ...
    def on_report(self, replica: Replica, report: wire.WorkerReport) -> None: ...
    def on_death(self, replica: Replica, cause: str, preempted: bool) -> None: ...
    def on_failure(self, error: Exception) -> None: ...


class ReplicaPool:
    def __init__(
        self, listener: Listener, config: EngineConfig, policy: Policy, recipe: EngineRecipe, log_level: int
    ) -> None:
        self._listener = listener
        self._config = config
        self._policy = policy
        self._starter = Starter(config, policy, recipe)
        self._log_level = log_level
        self._tasks: dict[Replica, asyncio.Task[None]] = {}
        self._target = 0
        self._most_ready = 0
        self._failed_starts = 0
        self._has_given_up = False
        self._past_totals: Counter[str] = Counter()
        self._external_cpus = ray.cluster_resources().get("CPU", 0) - ray.available_resources().get("CPU", 0)

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self._tasks if replica.ready]

    def totals(self) -> Counter[str]:
        """Return the counters summed over all replicas, including those that have been removed."""
        return sum(map(_counters, self._tasks), self._past_totals)

    def resize(self, target: int) -> None:
        self._target = target
        if len(self) < target and not self._has_given_up:
            self._grow(target)
        by_priority = sorted(
            self._tasks, key=lambda replica: (not replica.ready, replica.draining, -len(replica.requests))
        )
        for index, replica in enumerate(by_priority):
            replica.draining = index >= target
            if replica.draining and not replica.requests:
                self._tasks[replica].cancel()
                self._remove(replica)

    def allow_starts(self) -> None:
        """Let a pool that gave up on starting replicas try again, if no replica is ready."""
        if self._has_given_up and not self.ready:
            self._failed_starts, self._has_given_up = 0, False

    def clear(self) -> None:
        for replica, task in list(self._tasks.items()):
            task.cancel()
            self._remove(replica)
        if not self._most_ready:
            self._starter.identity = None  # The model never ran, and the user may fix it before the next try.

    def _grow(self, target: int) -> None:
        capacity = placement.Capacity.of_cluster()
        while len(self) < target:
            taken = self._external_cpus + sum(replica.bundle.get("CPU", 0) for replica in self._tasks)
            if (bundle := placement.reservation(self._config, capacity, len(self), taken)) is None:
                return
            replica = Replica(self._config, bundle, self._policy.worker_mask_bytes, self._log_level)
            self._tasks[replica] = self._listener.spawn(self._run(replica))

    def _remove(self, replica: Replica) -> None:
        del self._tasks[replica]
        self._past_totals += _counters(replica)
        replica.release()

    async def _run(self, replica: Replica) -> None:
        try:
            if problem := await self._place(replica):
                self._give_up(InputError(problem))
                return
            await self._starter.start(replica)
        except (RayError, ModelMismatch, TimeoutError) as error:
            self._remove(replica)
            self._on_failed_start(error)
            return
        replica.ready = True
        self._failed_starts = 0
        self._most_ready = max(self._most_ready, len(self.ready))
        assert self._starter.identity is not None and self._starter.vocabulary is not None
        self._listener.on_ready(self._starter.identity, self._starter.vocabulary)
        timeout = self._policy.hang_seconds
        try:
            await replica.serve(self._listener.on_report, timeout)
        except RayError as error:
            self._on_death(replica, connection.cause_of(error), getattr(error, "preempted", False))
        except TimeoutError:
            self._on_death(replica, f"its process has not answered in {timeout:g} seconds", preempted=False)

    def _on_death(self, replica: Replica, cause: str, preempted: bool) -> None:
        self._remove(replica)
        self.allow_starts()
        self._listener.on_death(replica, cause, preempted)

    async def _place(self, replica: Replica) -> str | None:
        """Wait until Ray has placed the replica, and return None, or else the reason why it never will."""
        placed, has_warned, unplaced_at = replica.place(), False, time.monotonic()
        while not (await asyncio.wait([placed], timeout=self._policy.placement_seconds))[0]:
            if replica.is_placed():
                if time.monotonic() - unplaced_at > self._policy.start_idle_seconds + self._policy.placement_seconds:
                    placed.cancel()
                    raise TimeoutError(f"its process has not come up in {self._policy.start_idle_seconds:g} seconds")
                continue
            unplaced_at = time.monotonic()
            needed = 1 if self._has_started else max(self._config.replica_range[0], 1)
            if replica not in list(self._tasks)[:needed] or len(self.ready) >= needed:
                continue
            if not self._has_started and (problem := self._why_no_room(replica)):
                return problem
            if not has_warned:
                wanted = " and ".join(f"{count:g} {name}(s)" for name, count in replica.bundle.items())
                self._listener.notify((logging.WARNING, f"waiting for a node with {wanted} free"))
                has_warned = True
        replica.pid, replica.node_id = placed.result()
        return None

    def _why_no_room(self, replica: Replica) -> str | None:
        capacity = placement.Capacity.of_cluster()
        if capacity.private:
            return f"too few of this machine's {capacity.gpus} GPU(s) are free; shut the other LLM down first"
        if (problem := placement.shortage(self._config, capacity)) and ray_internals.is_refused_by_autoscaler(
            replica.id
        ):
            return f"the autoscaler has no further node to offer, and {problem}"
        return None

    @property
    def _has_started(self) -> bool:
        """Whether the minimum number of replicas has ever been ready."""
        return self._most_ready >= max(self._config.replica_range[0], 1)

    def _on_failed_start(self, error: Exception) -> None:
        if not getattr(error, "preempted", False):
            self._failed_starts += 1
        cause = connection.cause_of(error) if isinstance(error, RayError) else str(error)
        # If an engine raises at startup and none has ever started, a retry would fail in the same way.
        is_hopeless = isinstance(error, RayTaskError) and not self._most_ready
        is_hopeless |= isinstance(error, ModelMismatch) and not self._has_started
        if is_hopeless or self._failed_starts >= STARTS_PER_REPLICA * max(self._target, 1):
            is_bad_argument = isinstance(error.cause if isinstance(error, RayTaskError) else error, ValueError)
            self._give_up(InputError(cause) if is_bad_argument else RunError(f"a replica cannot start: {cause}"))
        elif isinstance(error, TimeoutError):
            self._listener.notify((logging.WARNING, f"a replica did not start ({cause}); trying again"))

    def _give_up(self, error: Exception) -> None:
        self._has_given_up = True
        if self.ready and self._has_started:
            self._listener.notify((logging.WARNING, f"going on with {len(self.ready)} replica(s): {error}"))
        else:
            self.clear()
            self._listener.on_failure(error)


def _counters(replica: Replica) -> Counter[str]:
    return Counter(masks_shipped=replica.masks_shipped, **msgspec.structs.asdict(replica.counts))
