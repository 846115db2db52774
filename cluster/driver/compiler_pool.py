"""The pool of compiler actors, which start on demand or along with the first replica, and stop when idle."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import ray
from ray.exceptions import RayError

from ...actors.compiler import Compiler
from ...params import wire
from ...params.errors import RunError
from ..runtime import connection
from .mask_cache import TransientFailure
from .policy import Policy

MAX_COMPILERS = min(max((os.cpu_count() or 1) // 2, 4), 16)
MAX_BATCH = 64
MAX_DEATHS = 3


@dataclass(slots=True)
class CompileTask:
    key: str
    constraint: bytes
    uses: int
    queued_at: float = field(default_factory=time.monotonic)
    deaths: int = 0


class CompilerPool:
    """Compiles constraints in batches on compiler actors, and adds an actor whenever one has waited too long."""

    def __init__(
        self,
        policy: Policy,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        is_abandoned: Callable[[str], bool],
        deliver: Callable[[dict[str, wire.Compiled]], None],
    ) -> None:
        self._policy = policy
        self._spawn = spawn
        self._is_abandoned = is_abandoned
        self._deliver = deliver
        self._queue: deque[CompileTask] = deque()
        self._has_tasks = asyncio.Event()
        self._starting = False
        self._failed_starts = 0
        self.size = 0
        self._vocabulary = b""
        self._has_vocabulary = asyncio.Event()

    def set_vocabulary(self, pickled: bytes) -> None:
        """Store the pickled vocabulary that a worker supplied. No constraint compiles before this is called."""
        self._vocabulary = pickled
        self._has_vocabulary.set()
        self.rescale()

    def submit(self, key: str, constraint: bytes, uses: int) -> None:
        self._queue.append(CompileTask(key, constraint, uses))
        self._has_tasks.set()

    def rescale(self) -> None:
        if not self._queue or not self._has_vocabulary.is_set() or self._starting or self.size >= MAX_COMPILERS:
            return
        if not self.size or time.monotonic() - self._queue[0].queued_at >= self._policy.slow_compile_seconds:
            self.grow()

    def grow(self) -> None:
        self.size += 1
        self._starting = True
        self._spawn(self._run_compiler())

    async def _run_compiler(self) -> None:
        compiler: Any = ray.remote(Compiler).options(**connection.driver_options()).remote()
        try:
            if await self._start(compiler):
                while batch := await self._next_batch():
                    if not await self._compile(compiler, batch):
                        break
        finally:
            ray.kill(compiler)
            self.size -= 1
        self.rescale()

    async def _start(self, compiler: Any) -> bool:
        try:
            if not self._has_vocabulary.is_set():
                await compiler.preload.remote()
                await self._has_vocabulary.wait()
            await compiler.start.remote(cloudpickle.dumps(self._policy.compile_function), self._vocabulary)
        except RayError as error:
            self._failed_starts += 1
            if self._failed_starts >= MAX_DEATHS:
                raise RunError(f"a compiler cannot start: {connection.cause_of(error)}") from None
            return False
        finally:
            self._starting = False
        self._failed_starts = 0
        return True

    async def _next_batch(self) -> deque[CompileTask]:
        """Wait for the next batch of constraints. Return an empty batch after the idle timeout."""
        batch: deque[CompileTask] = deque()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._policy.compiler_idle_seconds):
                while not batch:
                    await self._has_tasks.wait()
                    self._take_tasks(batch)
        return batch

    def _take_tasks(self, batch: deque[CompileTask]) -> None:
        while self._queue and len(batch) < MAX_BATCH:
            # Retry a task alone after a crash: a dying compiler loses its last results, so the blame may be wrong.
            if batch and (batch[0].deaths or self._queue[0].deaths):
                break
            task = self._queue.popleft()
            if not self._is_abandoned(task.key):
                batch.append(task)
        if not self._queue:
            self._has_tasks.clear()

    async def _compile(self, compiler: Any, batch: deque[CompileTask]) -> bool:
        """Compile a batch and deliver its results. Return False if the compiler died or timed out."""
        slow, deadline = self._policy.slow_compile_seconds, self._policy.compile_deadline_seconds
        stream = compiler.compile.remote([(task.constraint, task.uses) for task in batch], slow / 2)
        # Results are delivered together, so that their requests reach an engine together.
        results: dict[str, wire.Compiled] = {}
        try:
            while batch:
                following = asyncio.ensure_future(_next_result(stream))
                await asyncio.wait([following], timeout=slow)
                if not following.done():
                    self._deliver(results)
                    results = {}
                    self._requeue(batch, keep=1)
                if (compiled := await asyncio.wait_for(following, deadline - slow)) is None:
                    break
                results[batch.popleft().key] = compiled
        except TimeoutError:
            error = f"it did not compile within {deadline:g} seconds"
            results[batch.popleft().key] = TransientFailure(error=error)
            return False
        except RayError:
            batch[0].deaths += 1
            if batch[0].deaths >= MAX_DEATHS:
                results[batch.popleft().key] = TransientFailure(error=f"it killed {MAX_DEATHS} compilers")
            return False
        finally:
            self._deliver(results)
            self._requeue(batch, keep=0)
        return True

    def _requeue(self, batch: deque[CompileTask], keep: int) -> None:
        while len(batch) > keep:
            self._queue.appendleft(batch.pop())
            self._has_tasks.set()
        if keep:
            self.rescale()


async def _next_result(stream: Any) -> wire.Compiled | None:
    reference = await anext(stream, None)
    return None if reference is None else await reference
