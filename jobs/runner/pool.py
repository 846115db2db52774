"""Runs a stage's shards on a pool of Ray Data actors.

The blocks that reach an actor hold shard numbers, not rows. A stage of its own for reading would run ahead of the model
until the object store was full, and Ray Data would take that as a reason to ask for more machines.

Each actor has a range of neighbouring shards, so that it reads its part of the input once. A new actor takes the second
half of the longest range that is left.
"""

import dataclasses
import logging
import math
import pickle
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress

import pyarrow as pa
import ray.data
from ray.exceptions import RayError

from ...cluster.client import Client
from ...cluster.runtime import connection
from ...params.config import EngineConfig
from ...params.errors import RayformError, RunError
from ..files.paths import is_shared
from .feeder import Feeder, map_with_feeder
from .quiet import quiet, without_false_alarm
from .saved_answers import LAST_SAVE_SECONDS, SAVE_SECONDS, before_stopping
from .shards import Assignment, ShardReport, ShardRunner

logger = logging.getLogger("rayform")

MAX_OPEN_SHARDS = 128
FIRST_ACTORS = 4
"""On shared storage, a stage starts with one actor on each node, up to this many."""
WAIT_SECONDS = 15
"""The pool of actors doubles when the engines have been short of requests for most of this many seconds."""

Reports = Generator[ShardReport | None, None, None]
"""A pool's progress: first None, once work has begun, and then a report for each finished shard."""
Pool = Callable[[Client, EngineConfig, Assignment], Reports]


def on_ray_data(client: Client, engine: EngineConfig, assignment: Assignment) -> Reports:
    """Run a stage's shards on Ray Data: across the cluster if every node can reach the files, else on this node."""
    settings = assignment.plan.settings
    images = [task.engine.allowed_local_media_path for task in settings.steps.tasks.values()]
    is_spread = not connection.is_private() and all(
        map(is_shared, filter(None, [settings.input, settings.output, settings.reuse, *images]))
    )
    with quiet("ray.data"), before_stopping(lambda: client.interrupt(LAST_SAVE_SECONDS)):
        pool = _Actors(client, engine, assignment)
        with closing(pool.spread() if is_spread else pool.reports(assignment.shards, None)) as reports:
            with without_false_alarm():
                started = next(reports)
            yield started
            yield from reports


class ShardFeeder(Feeder):
    def __init__(self, client: Client, assignment: Assignment) -> None:
        super().__init__()
        self._run = ShardRunner(client, assignment)
        threading.Thread(target=self._keep_saving, args=(client,), name="rayform-saving", daemon=True).start()

    def _keep_saving(self, client: Client) -> None:
        with suppress(RunError):  # The job is over.
            while True:
                client.wait_for_interrupt(SAVE_SECONDS)
                self._run.save()

    def __call__(self, block: pa.Table) -> pa.Table:
        return pa.table({"outcome": [pickle.dumps(self._outcome(shard)) for shard in block["shard"].to_pylist()]})

    def _outcome(self, shard: int | None) -> ShardReport | Exception | None:
        """Run a shard and return its report. An expected error is returned, since Ray Data would bury it in
        tracebacks.
        """
        try:
            return None if shard is None else self._run(shard)
        except (RayformError, OSError, MemoryError) as error:
            return error
        finally:
            pa.default_memory_pool().release_unused()  # Or each thread would keep the buffers of its last shard.


class _Actors:
    def __init__(self, client: Client, engine: EngineConfig, assignment: Assignment) -> None:
        self._client, self._assignment = client, assignment
        self._batch = engine.max_num_seqs * engine.replica_range[1]
        # Enough shards to fill every engine twice, one more whose last rows linger, and one being written.
        rows_per_shard = assignment.rows / len(assignment.shards)
        self._open_shards = min(math.ceil(2 * self._batch / rows_per_shard) + 2, MAX_OPEN_SHARDS)
        self._ranges: list[tuple[str, deque[int]]] = []
        """Each actor's node, and the shards that it has yet to report."""
        self._outcomes: queue.SimpleQueue[ShardReport | Exception | None] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def reports(self, shards: list[int], node: str | None) -> Reports:
        """Run shards on one actor. Yield None once it has started, and then each shard's report in order."""
        blocks = [{"shard": shard} for shard in (None, *shards)]  # None asks only whether the actor has started.
        dataset = map_with_feeder(
            ray.data.from_items(blocks, override_num_blocks=len(blocks)),
            ShardFeeder,
            (self._client, dataclasses.replace(self._assignment, shards=shards)),
            self._client.secrets,
            calls_at_once=self._open_shards,
            batch_size=None,
            node=node,
        )
        dataset.context.enable_progress_bars = False
        dataset.context.execution_options.preserve_order = True
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for outcome in map(pickle.loads, pa.table(block)["outcome"].to_pylist()):
                    if isinstance(outcome, Exception):
                        raise outcome
                    yield outcome
        except RayError as error:
            raise RunError(f"the job's Ray Data stage failed: {connection.cause_of(error)}") from error

    def spread(self) -> Reports:
        """Run the shards on actors across the cluster, adding more while the engines wait. Yield as `reports` does."""
        shards, nodes = self._assignment.shards, _nodes()
        count = min(len(nodes), len(shards), FIRST_ACTORS)
        try:
            for number in range(count):
                self._start(shards[number * len(shards) // count : (number + 1) * len(shards) // count], nodes)
            left, has_begun, waits = len(shards), False, deque[bool](maxlen=WAIT_SECONDS)
            next_look = time.monotonic() + 1
            while left:
                with suppress(queue.Empty):
                    if isinstance(outcome := self._outcomes.get(timeout=1), Exception):
                        raise outcome
                    if outcome is not None or not has_begun:
                        left, has_begun = left - (outcome is not None), True
                        yield outcome
                if has_begun and time.monotonic() > next_look:
                    waits.append(self._client.backlog() < self._batch)
                    next_look = time.monotonic() + 1
                    if len(waits) == WAIT_SECONDS and 2 * sum(waits) > WAIT_SECONDS:
                        self._grow()
                        waits.clear()
        finally:
            with self._lock:
                for _, own in self._ranges:
                    own.clear()

    def _grow(self) -> None:
        nodes = _nodes()
        with self._lock:
            busy = sum(bool(own) for _, own in self._ranges)
            for _ in range(min(busy, max(sum(nodes.values()), 1) - busy)):
                longest = max((own for _, own in self._ranges), key=len)
                if (count := min(len(longest) // 2, len(longest) - self._open_shards)) > 0:
                    self._start([longest.pop() for _ in range(count)][::-1], nodes)

    def _start(self, shards: list[int], nodes: dict[str, int]) -> None:
        taken = Counter(node for node, own in self._ranges if own)
        node, own = min(nodes, key=lambda node: taken[node] / max(nodes[node], 1)), deque(shards)
        self._ranges.append((node, own))
        logger.debug("starting an actor for %d shards on the node %s", len(shards), node)
        threading.Thread(target=self._forward, args=(shards, node, own), name="rayform-shards").start()

    def _forward(self, shards: list[int], node: str, own: deque[int]) -> None:
        """Queue one actor's reports, until it reaches the shards that another actor has taken over."""
        try:
            with closing(self.reports(shards, node)) as reports:
                for report in reports:
                    with self._lock:
                        if own and (report is None or own.popleft() == report.shard):
                            self._outcomes.put(report)
                        if not own:
                            return
        except Exception as error:
            self._outcomes.put(error)


def _nodes() -> dict[str, int]:
    """Return the CPU count of each live node by id. Nodes without CPUs are left out, unless no node has any."""
    cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    return {node: count for node, count in cpus.items() if count} or cpus
