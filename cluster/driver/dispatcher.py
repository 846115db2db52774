"""The life of a request: it waits for its grammar, runs on a replica, and runs again if that one dies."""

import asyncio
import itertools
import logging
import random
import time
import traceback
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from ...params import wire
from ...params.config import EngineConfig
from ...params.outputs import ReplicaStats, RequestOutput, Stats
from .compiler_pool import CompilerPool
from .mask_cache import MaskCache
from .metrics import Metrics
from .policy import Policy
from .replica import Replica
from .replica_pool import ReplicaPool
from .requests import Run, Ticket
from .routing import Router
from .scaling import Scaler

# A request fails once it has seen this many workers die, the last with no other request on it.
MAX_DEATHS = 3
# Each death from the second on splits the suspects into this many groups.
SUSPECT_GROUPS = 8
# If this many requests fail that way before any has finished, the fault is the engine's.
MAX_KILLERS = 4


class Dispatcher:
    """All of it runs on the driver's event loop, so nothing here needs a lock."""

    def __init__(
        self,
        config: EngineConfig,
        policy: Policy,
        pickled_factory: bytes,
        log_level: int,
        notify: Callable[[wire.Notice], None],
    ) -> None:
        self.notify = notify
        self._config = config
        self._policy = policy
        self._tickets: dict[int, Ticket] = {}
        self._ids = itertools.count()
        self._seeds = random.Random(config.seed)
        self._router = Router(config.max_num_seqs, policy.straggler_seconds)
        self._scaler = Scaler(config, policy)
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()
        self._start_error: Exception | None = None
        self._expected = 0
        self._retried = 0
        self._killers = 0
        self._has_answered = False
        self._broken: Exception | None = None
        self.masks = MaskCache(policy.driver_mask_bytes, notify)
        self.compilers = CompilerPool(policy, self.spawn, self.masks.forget_if_unused, self._on_compiled)
        self.replicas = ReplicaPool(self, config, policy, pickled_factory, log_level)

    async def start(self) -> None:
        """Returns when the minimum of replicas is ready."""
        if self._broken is None:
            self.spawn(self._keep_time())
        if self._config.replica_range[0]:
            await self._started.wait()
        if self._start_error is not None:
            raise self._start_error

    def stop(self, error: Exception) -> None:
        """Ends all runs, present and future, with this error."""
        self._broken = self._broken or error
        self.replicas.clear()
        self.on_failure(error)
        for task in self._tasks:
            task.cancel()

    def submit(self, run: Run, submission: wire.Submission) -> None:
        if error := self._broken or run.error:
            self.end(run, error)
            return
        now = time.monotonic()
        tickets = [
            Ticket(next(self._ids), run, position, body, submission.params[index], prefixes, self._new_seed(), now)
            for position, body, index, prefixes in submission.requests
        ]
        self._order_grammars(tickets, submission)
        for ticket in tickets:
            self._tickets[ticket.id] = run.tickets[ticket.id] = ticket
            if ticket.params.constraint_key is not None:
                ticket.mask = self.masks.acquire(ticket.params.constraint_key)
        self._expected = submission.expected
        self._admit(tickets)
        self.replicas.allow_starts()
        self._rescale()

    def end(self, run: Run, error: Exception | None = None) -> None:
        """Aborts what is left of the run."""
        run.is_over, run.error = True, error
        run.changed.set()
        if run.tickets:
            for ticket in list(run.tickets.values()):
                self._settle(ticket)
            self._router.drop_done()
            self._dispatch()

    def stats(self) -> Stats:
        replicas = [ReplicaStats(replica.pid, replica.node_id, replica.finished) for replica in self.replicas.ready]
        totals: dict[str, Any] = dict(self.replicas.totals())
        return Stats(**totals, grammars_compiled=self.masks.compiled, retried_requests=self._retried, replicas=replicas)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs it in the background. If it raises, callers get an error instead of waiting for ever."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def on_ready(self, vocabulary: bytes) -> None:
        if len(self.replicas.ready) >= self._config.replica_range[0]:
            self._started.set()
        self.compilers.vocabulary = vocabulary
        self.compilers.rescale()
        self._dispatch()

    def on_report(self, replica: Replica, report: wire.Report) -> None:
        for notice in report.notices:
            self.notify(notice)
        for ticket_id, finished, output in report.outputs:
            if (ticket := replica.tickets.get(ticket_id)) is None:
                continue  # It was aborted, or another replica was faster.
            ticket.run.outputs.append((ticket.position, output))
            ticket.run.changed.set()
            if finished:
                self._has_answered = True
                replica.complete(ticket)
                self._settle(ticket)
            elif not ticket.has_streamed:
                ticket.has_streamed = True
                _keep_only(ticket, replica)
        self._dispatch()

    def on_death(self, replica: Replica, cause: str, preempted: bool) -> None:
        held = list(replica.tickets.values())
        replica.tickets.clear()
        again = []
        for ticket in held:
            ticket.holders.remove(replica)
            if not preempted:
                ticket.deaths += 1
            if ticket.holders:
                continue
            if ticket.has_streamed and ticket.params.deltas:
                # A second run need not begin with the very text that the caller already has.
                self._fail(ticket, f"the worker failed in mid-stream: {cause}")
            elif ticket.deaths >= MAX_DEATHS and len(held) == 1:
                self._fail(ticket, f"the request brought down {ticket.deaths} workers: {cause}")
                self._killers += 1
            else:
                ticket.company = max(len(held) // SUSPECT_GROUPS, 1)
                again.append(ticket)
        self._retried += len(again)
        self._router.add_again(again)
        self.notify((logging.WARNING, f"a replica failed ({cause}); {len(again)} request(s) will run again"))
        if self._killers >= MAX_KILLERS and not self._has_answered:
            self._killers = 0
            self._end_all(RuntimeError(f"the engine fails on every request: {cause}"))
        self._rescale()
        self._dispatch()

    def on_failure(self, error: Exception) -> None:
        """There is no replica, and none is coming."""
        if not self._started.is_set():
            self._start_error = error
            self._started.set()
        self._end_all(error)

    def _new_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def _order_grammars(self, tickets: list[Ticket], submission: wire.Submission) -> None:
        # What repeats within this submission is taken to repeat at the same rate in the rest of the job.
        scale = max(submission.expected / len(tickets), 1)
        for key, count in Counter(ticket.params.constraint_key for ticket in tickets).items():
            if key is not None and key not in self.masks:
                self.compilers.order(key, submission.constraints[key], 1 + round((count - 1) * scale))

    def _on_compiled(self, results: dict[str, wire.Compiled]) -> None:
        tickets = [ticket for key, compiled in results.items() for ticket in self.masks.store(key, compiled)]
        self._admit(sorted(tickets, key=lambda ticket: ticket.id))

    def _admit(self, tickets: list[Ticket]) -> None:
        runnable = []
        for ticket in tickets:
            if ticket.mask is None or ticket.mask.grammar is not None:
                runnable.append(ticket)
            elif ticket.mask.error is not None:
                self._fail(ticket, wire.BAD_CONSTRAINT + ticket.mask.error)
            else:
                ticket.mask.waiting.append(ticket)
        self._router.add(runnable)
        self._dispatch()

    def _dispatch(self) -> None:
        self._router.dispatch(self.replicas.ready)

    def _fail(self, ticket: Ticket, error: str) -> None:
        output = RequestOutput.failed(ticket.id, error, ticket.params.samples)
        ticket.run.outputs.append((ticket.position, wire.encode_output(output)))
        ticket.run.changed.set()
        self._settle(ticket)

    def _settle(self, ticket: Ticket) -> None:
        ticket.done = True
        del self._tickets[ticket.id], ticket.run.tickets[ticket.id]
        for replica in ticket.holders:
            replica.abort(ticket)
        if ticket.mask is not None:
            self.masks.release(ticket.mask)

    def _end_all(self, error: Exception) -> None:
        for run in {ticket.run for ticket in self._tickets.values()}:
            self.end(run, error)

    def _rescale(self) -> None:
        now, ready = time.monotonic(), len(self.replicas.ready)
        oldest = next(iter(self._tickets.values()), None)
        # Nodes take minutes to come, so a job that starts from nothing asks at once for all that it will need.
        backlog = max(len(self._tickets), self._expected if oldest and not ready else 0)
        arrival = oldest.arrived_at if oldest else now
        self.replicas.resize(self._scaler.target(now, backlog, arrival, len(self.replicas), ready))
        self.compilers.rescale()

    async def _keep_time(self) -> None:
        metrics = Metrics(self._config.model)
        while True:
            self._rescale()
            self._dispatch()
            metrics.record(self.stats(), len(self._tickets))
            await asyncio.sleep(self._policy.tick_seconds)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(error)
            self.stop(RuntimeError(f"rayform's driver failed: {wire.describe(error)}"))


def _keep_only(ticket: Ticket, replica: Replica) -> None:
    """A stream must come from one replica alone."""
    for other in ticket.holders:
        if other is not replica:
            other.abort(ticket)
    ticket.holders = [replica]
