"""The driver, the Ray actor through which every client reaches the engines."""

import asyncio
import contextlib
import gc
import time
from collections import deque
from collections.abc import Awaitable

import msgspec
from ray.exceptions import RayError

from ...actors.engine.models.identity import ModelIdentity
from ...params import wire
from ...params.attachments import Attachment
from ...params.config import EngineConfig
from ...params.errors import RunError
from ...params.outputs import Stats
from .dispatcher import Dispatcher
from .policy import Policy
from .requests import ClientRun
from .startup import EngineRecipe

MAX_UNREAD_NOTICES = 1000
_POLL_SECONDS = 0.05
SHUT_DOWN = "this LLM has been shut down"


class Driver:
    """The async Ray actor that takes requests from clients, runs them on replicas, and returns their outputs.

    Ray does not order the calls of an async actor, so a client passes the result of an earlier call as `after`.
    """

    def __init__(self, config: EngineConfig, policy: Policy, recipe: EngineRecipe, log_level: int) -> None:
        self._runs: dict[str, ClientRun] = {}
        self._notices: deque[wire.Notice] = deque(maxlen=MAX_UNREAD_NOTICES)
        self._has_notices = asyncio.Event()
        self._interrupted, self._listeners = asyncio.Event(), 0
        self._dispatcher = Dispatcher(config, policy, recipe, log_level, self._notify)
        gc.freeze()  # Requests trigger full GCs, which then need not scan Ray's long-lived objects.

    async def start(self) -> None:
        await self._dispatcher.start()

    async def hold(self, run_id: str) -> None:
        """Wait until the run is closed. The pending call is the run's lease: Ray fails it if the client dies."""
        await self._run(run_id).closed.wait()
        self._runs.pop(run_id, None)

    async def submit(
        self,
        run_id: str,
        submission: bytes,
        attached: dict[int, list[Attachment]],
        lease: list[Awaitable[None]],
        after: None,
    ) -> None:
        run = self._run(run_id)
        if not run.is_leased:
            run.is_leased = True
            self._dispatcher.spawn(self._close_if_client_dies(run_id, lease[0]))
        self._dispatcher.submit(run, msgspec.msgpack.decode(submission, type=wire.Submission), attached)

    async def collect(self, run_id: str, after: None) -> list[tuple[int, bytes]]:
        """Wait for outputs of the run, and return each one, encoded, with its request's position."""
        if (run := self._runs.get(run_id)) is None:
            return []  # The client was interrupted, and its `close` came first.
        while not run.outputs and not run.is_over:
            run.changed.clear()
            await run.changed.wait()
        if not run.outputs and run.error is not None:
            raise run.error
        outputs, run.outputs = run.outputs, []
        return outputs

    async def close(self, run_id: str, after: None) -> None:
        if (run := self._runs.get(run_id)) is not None:
            self._dispatcher.end(run)
            run.closed.set()

    async def model_identity(self, expected: int) -> ModelIdentity:
        return await self._dispatcher.model_identity(expected)

    async def stats(self) -> Stats:
        return self._dispatcher.stats()

    async def reset_prefix_cache(self) -> None:
        self._dispatcher.duplicates.forget()
        resets = (replica.reset_prefix_cache() for replica in self._dispatcher.replicas.ready)
        await asyncio.gather(*resets, return_exceptions=True)  # A replica that has died has lost its cache anyway.

    async def wait_for_interrupt(self, seconds: float) -> None:
        """Return after `seconds`, or as soon as somebody calls `interrupt`."""
        self._listeners += 1
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._interrupted.wait(), seconds)
        finally:
            self._listeners -= 1

    async def interrupt(self, seconds: float) -> None:
        """Wake the callers of `wait_for_interrupt`, and wait up to `seconds` until they have all called it again."""
        listeners, deadline = self._listeners, time.monotonic() + seconds
        self._interrupted.set()
        self._interrupted = asyncio.Event()
        await asyncio.sleep(_POLL_SECONDS)
        while self._listeners < listeners and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def backlog(self) -> int:
        return self._dispatcher.backlog

    async def notices(self) -> list[wire.Notice]:
        """Wait for log messages for the user, and return them."""
        await self._has_notices.wait()
        return self._take_notices()

    async def shutdown(self) -> list[wire.Notice]:
        """Fail all runs, free the replicas, and return the remaining log messages."""
        self._dispatcher.stop(RunError(SHUT_DOWN))
        return self._take_notices()

    def _run(self, run_id: str) -> ClientRun:
        return self._runs.get(run_id) or self._runs.setdefault(run_id, ClientRun())

    async def _close_if_client_dies(self, run_id: str, lease: Awaitable[None]) -> None:
        """Close the run when its lease ends. There is no timeout, so a slow or paused client keeps its run."""
        with contextlib.suppress(RayError):
            await lease
        await self.close(run_id, None)
        self._runs.pop(run_id, None)

    def _notify(self, notice: wire.Notice) -> None:
        self._notices.append(notice)
        self._has_notices.set()

    def _take_notices(self) -> list[wire.Notice]:
        notices = list(self._notices)
        self._notices.clear()
        self._has_notices.clear()
        return notices
