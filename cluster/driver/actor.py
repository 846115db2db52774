"""The actor through which every caller reaches the engines."""

import asyncio
import gc
from collections import deque

import msgspec

from ...actors.engine.models.identity import ModelIdentity
from ...params import wire
from ...params.config import EngineConfig
from ...params.outputs import Stats
from .dispatcher import Dispatcher
from .policy import Policy
from .requests import Run
from .startup import EngineRecipe

MAX_UNREAD_NOTICES = 1000
SHUT_DOWN = "this LLM has been shut down"


class Driver:
    """Ray keeps no order among the calls of an async actor, so a call names the result that it must come `after`."""

    def __init__(self, config: EngineConfig, policy: Policy, recipe: EngineRecipe, log_level: int) -> None:
        self._runs: dict[str, Run] = {}
        self._notices: deque[wire.Notice] = deque(maxlen=MAX_UNREAD_NOTICES)
        self._has_notices = asyncio.Event()
        self._dispatcher = Dispatcher(config, policy, recipe, log_level, self._notify)
        gc.freeze()  # Requests set off full collections, which need not walk all of Ray each time.

    async def start(self) -> None:
        await self._dispatcher.start()

    async def submit(self, run_id: str, submission: bytes, after: None) -> None:
        run = self._runs.get(run_id) or self._runs.setdefault(run_id, Run())
        self._dispatcher.submit(run, msgspec.msgpack.decode(submission, type=wire.Submission))

    async def collect(self, run_id: str, after: None) -> list[tuple[int, bytes]]:
        """Waits for outputs of the run, and returns each with its request's position."""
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
        self._dispatcher.end(self._runs.pop(run_id))

    async def model_identity(self, expected: int) -> ModelIdentity:
        return await self._dispatcher.model_identity(expected)

    async def stats(self) -> Stats:
        return self._dispatcher.stats()

    async def notices(self) -> list[wire.Notice]:
        """Waits for something to log."""
        await self._has_notices.wait()
        return self._take_notices()

    async def shutdown(self) -> list[wire.Notice]:
        """Frees the replicas, and returns the last notices."""
        self._dispatcher.stop(RuntimeError(SHUT_DOWN))
        return self._take_notices()

    def _notify(self, notice: wire.Notice) -> None:
        self._notices.append(notice)
        self._has_notices.set()

    def _take_notices(self) -> list[wire.Notice]:
        notices = list(self._notices)
        self._notices.clear()
        self._has_notices.clear()
        return notices
