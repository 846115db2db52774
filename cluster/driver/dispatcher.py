"""Manages each request's life: it waits for its grammar, runs on a replica, and is retried if the replica dies."""

import asyncio
import itertools
import logging
import random
import time
import traceback
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from ...actors.engine.models.identity import ModelIdentity
from ...params import wire
from ...params.attachments import Attachment
from ...params.config import EngineConfig
from ...params.errors import RunError
from ...params.outputs import ReplicaStats, RequestOutput, Stats
from .compiler_pool import CompilerPool
from .duplicates import Duplicates
from .mask_cache import MaskCache
from .metrics import Metrics
from .policy import Policy, max_running
from .replica import Replica
from .replica_pool import ReplicaPool
from .requests import ClientRun, PendingRequest
from .routing import Router
from .scaling import Scaler
from .startup import EngineRecipe

# A request fails once this many workers have died while running it, the last with no other request.
MAX_DEATHS = 3
# From the second death on, a dead worker's requests are retried in this many groups, to isolate the culprit.
SUSPECT_GROUPS = 8
# If this many requests fail by killing workers before any has finished, the engine itself is at fault.
MAX_POISON_REQUESTS = 4


class Dispatcher:
    """Tracks all requests, and coordinates the compilers, the router and the replicas that serve them.

    It runs entirely on the driver's event loop, so it needs no locks.
    """

    def __init__(
        self,
        config: EngineConfig,
        policy: Policy,
        recipe: EngineRecipe,
        log_level: int,
        notify: Callable[[wire.Notice], None],
    ) -> None:
        self.notify = notify
        self._config = config
        self._policy = policy
        self._requests: dict[int, PendingRequest] = {}
        self._awaiting_masks: dict[str, list[PendingRequest]] = {}
        self._ids = itertools.count()
        self._seeds = random.Random(config.seed)
        self._router = Router(max_running(config), policy.straggler_seconds, policy.replica_attached_bytes)
        self._scaler = Scaler(config, policy)
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()
        self._start_error: Exception | None = None
        self._identity: ModelIdentity | None = None
        self._identity_waiter: asyncio.Future[ModelIdentity] | None = None
        self._expected = 0
        self._retried = 0
        self._fallbacks: dict[str, None] = {}
        self._context: int | None = None
        self._poison_requests = 0
        self._has_answered = False
        self._broken: Exception | None = None
        self.duplicates = Duplicates(policy.remembered_output_bytes)
        self.masks = MaskCache(policy.driver_mask_bytes, notify)
        self.compilers = CompilerPool(policy, self.spawn, self._forget_mask_if_unused, self._on_compiled)
        self.replicas = ReplicaPool(self, config, policy, recipe, log_level)

    async def start(self) -> None:
        """Start the control loop, and wait until the minimum number of replicas is ready."""
        if self._broken is None:
            self.spawn(self._control_loop())
        if self._config.replica_range[0]:
            if self._policy.starts_compiler_early and not self.compilers.size:
                self.compilers.grow()
            await self._started.wait()
        if self._start_error is not None:
            raise self._start_error

    async def model_identity(self, expected: int) -> ModelIdentity:
        """Return the model's identity once a replica is ready, starting those that `expected` requests need."""
        if self._identity is not None:
            return self._identity
        if self._broken is not None:
            raise self._broken
        waiter = self._identity_waiter = self._identity_waiter or asyncio.Future()
        self._expected = max(expected, 1)
        self.replicas.allow_starts()
        self._rescale()
        return await asyncio.shield(waiter)

    @property
    def backlog(self) -> int:
        return len(self._requests)

    def stop(self, error: Exception) -> None:
        """Free the replicas, and fail all current and future runs with `error`."""
        self._broken = self._broken or error
        self.replicas.clear()
        self.on_failure(error)
        for task in self._tasks:
            task.cancel()

    def submit(self, run: ClientRun, submission: wire.Submission, attached: dict[int, list[Attachment]]) -> None:
        if error := self._broken or run.error:
            self.end(run, error)
            return
        now, params = time.monotonic(), submission.params
        requests = [
            PendingRequest(next(self._ids), run, position, body, params[index], prefixes, self._new_seed(), now)
            for position, body, index, prefixes in submission.requests
        ]
        if attached:
            for request in requests:
                request.attachments = attached.get(request.position, ())
        self._compile_grammars(requests, submission)
        for request in requests:
            self._requests[request.id] = run.requests[request.id] = request
            request.shared_key = submission.shared_keys.get(request.position)
            if request.params.constraint_key is not None:
                request.mask = self.masks.acquire(request.params.constraint_key)
        self._expected = submission.expected
        self._go_on(*self.duplicates.sort(requests))
        self._dispatch()
        self.replicas.allow_starts()
        self._rescale()

    def end(self, run: ClientRun, error: Exception | None = None) -> None:
        """Mark the run as over, with an optional error, and abort its unfinished requests."""
        run.is_over, run.error = True, error
        run.changed.set()
        if run.requests:
            for request in list(run.requests.values()):
                self._finish(request)
            self._router.drop_done()
            self._dispatch()

    def stats(self) -> Stats:
        replicas = [ReplicaStats(replica.pid, replica.node_id, replica.finished) for replica in self.replicas.ready]
        totals: dict[str, Any] = dict(self.replicas.totals(), fallbacks=list(self._fallbacks))
        totals |= {"deduplicated_requests": self.duplicates.count, "max_model_len": self._context}
        return Stats(**totals, grammars_compiled=self.masks.compiled, retried_requests=self._retried, replicas=replicas)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a coroutine as a background task. If it raises, all runs fail instead of waiting forever."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def on_ready(self, identity: ModelIdentity, vocabulary: bytes) -> None:
        self._identity, self._context = identity, min(replica.context for replica in self.replicas.ready)
        self._fallbacks |= dict.fromkeys(fallback for replica in self.replicas.ready for fallback in replica.fallbacks)
        if self._identity_waiter is not None:
            self._identity_waiter.set_result(identity)
            self._identity_waiter = None
        if len(self.replicas.ready) >= self._config.replica_range[0]:
            self._started.set()
        self.compilers.set_vocabulary(vocabulary)
        self._dispatch()

    def on_report(self, replica: Replica, report: wire.WorkerReport) -> None:
        for notice in report.notices:
            self.notify(notice)
        for request_id, finished, output in report.outputs:
            if (request := replica.requests.get(request_id)) is None:
                continue  # It was aborted, or another replica was faster.
            request.run.outputs.append((request.position, output))
            request.run.changed.set()
            if finished:
                self._has_answered = True
                replica.complete(request)
                self._finish(request, output)
            elif not request.has_streamed:
                request.has_streamed = True
                _keep_only(request, replica)
        self._dispatch()

    def on_death(self, replica: Replica, cause: str, preempted: bool) -> None:
        held = list(replica.requests.values())
        replica.requests.clear()
        again = []
        for request in held:
            request.replicas.remove(replica)
            if not preempted:
                request.deaths += 1
            if request.replicas:
                continue
            if request.has_streamed and request.params.deltas:
                # A retry might not reproduce the text that the caller has already received.
                self._fail(request, f"the worker failed in mid-stream: {cause}")
            elif request.deaths >= MAX_DEATHS and len(held) == 1:
                self._fail(request, f"the request brought down {request.deaths} workers: {cause}")
                self._poison_requests += 1
            else:
                request.max_batch_size = max(len(held) // SUSPECT_GROUPS, 1)
                again.append(request)
        self._retried += len(again)
        self._router.requeue(again)
        self.notify((logging.WARNING, f"a replica failed ({cause}); {len(again)} request(s) will run again"))
        if self._poison_requests >= MAX_POISON_REQUESTS and not self._has_answered:
            self._poison_requests = 0
            self._end_all(RunError(f"the engine fails on every request: {cause}"))
        self._rescale()
        self._dispatch()

    def on_failure(self, error: Exception) -> None:
        """Fail the waiting callers and all open runs with `error`, because no replica is running or will start."""
        if not self._started.is_set():
            self._start_error = error
            self._started.set()
        if self._identity_waiter is not None:
            self._identity_waiter.set_exception(error)
            self._identity_waiter = None
        self._end_all(error)

    def _new_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def _compile_grammars(self, requests: list[PendingRequest], submission: wire.Submission) -> None:
        # Estimate each constraint's uses in the whole job from how often it repeats in this submission.
        scale = max(submission.expected / len(requests), 1)
        for key, count in Counter(request.params.constraint_key for request in requests).items():
            if key is not None and self.masks.should_compile(key):
                self.compilers.submit(key, submission.constraints[key], 1 + round((count - 1) * scale))

    def _on_compiled(self, results: dict[str, wire.Compiled]) -> None:
        requests = []
        for key, compiled in results.items():
            self.masks.store(key, compiled)
            requests += [request for request in self._awaiting_masks.pop(key, ()) if not request.done]
        self._admit(sorted(requests, key=lambda request: request.id))
        self._dispatch()

    def _forget_mask_if_unused(self, key: str) -> bool:
        if is_forgotten := self.masks.forget_if_unused(key):
            self._awaiting_masks.pop(key, None)
        return is_forgotten

    def _admit(self, requests: list[PendingRequest]) -> None:
        runnable = []
        for request in requests:
            if request.mask is None or request.mask.grammar is not None:
                runnable.append(request)
            elif request.mask.error is not None:
                self._fail(request, wire.BAD_CONSTRAINT + request.mask.error)
            else:
                self._awaiting_masks.setdefault(request.mask.key, []).append(request)
        self._router.add(runnable)

    def _dispatch(self) -> None:
        self._router.dispatch(self.replicas.ready)

    def _fail(self, request: PendingRequest, error: str) -> None:
        self._answer(request, wire.encode_output(RequestOutput.failed(request.id, error, request.params.samples)))

    def _answer(self, request: PendingRequest, output: bytes) -> None:
        request.run.outputs.append((request.position, output))
        request.run.changed.set()
        self._finish(request, b"")  # No engine produced this output for it, so nothing is cached.

    def _go_on(self, to_run: list[PendingRequest], answered: list[tuple[PendingRequest, bytes]]) -> None:
        for request, output in answered:
            self._answer(request, output)
        if to_run:
            self._admit(to_run)

    def _finish(self, request: PendingRequest, output: bytes | None = None) -> None:
        request.done = True
        del self._requests[request.id], request.run.requests[request.id]
        for replica in request.replicas:
            replica.abort(request)
        request.attachments = ()  # `_awaiting_masks` may keep the request alive for long, so free these now.
        if request.mask is not None:
            self.masks.release(request.mask)
        if request.shared_key is not None:
            self._go_on(*self.duplicates.release(request, output))

    def _end_all(self, error: Exception) -> None:
        for run in {request.run for request in self._requests.values()}:
            self.end(run, error)

    def _rescale(self) -> None:
        now, ready = time.monotonic(), len(self.replicas.ready)
        oldest = next(iter(self._requests.values()), None)
        # Nodes take minutes to come, so a job that starts from nothing asks at once for all that it will need.
        is_awaited = oldest is not None or self._identity_waiter is not None
        backlog = max(len(self._requests), self._expected if is_awaited and not ready else 0)
        arrival = oldest.arrived_at if oldest else now
        self.replicas.resize(self._scaler.target(now, backlog, arrival, len(self.replicas), ready))
        self.compilers.rescale()

    async def _control_loop(self) -> None:
        metrics = Metrics(self._config.model)
        while True:
            self._rescale()
            self._dispatch()
            metrics.record(self.stats(), len(self._requests))
            await asyncio.sleep(self._policy.tick_seconds)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(error)
            self.stop(RunError(f"rayform's driver failed: {wire.describe(error)}"))


def _keep_only(request: PendingRequest, replica: Replica) -> None:
    """Abort the request on every replica but this one, since a stream must come from a single replica."""
    for other in request.replicas:
        if other is not replica:
            other.abort(request)
    request.replicas = [replica]
