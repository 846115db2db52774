"""Starts a replica's engine, checking that it loads the same model as the first replica and does not hang."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from ...actors.activity import Activity
from ...actors.engine.models.identity import ModelIdentity
from ...params.config import EngineConfig
from ...params.errors import InputError
from ..runtime.secrets import Secrets
from .policy import Policy
from .replica import Replica

POLLS_PER_TIMEOUT = 8
# Activity below these rates is not progress: Ray's own threads, or a log of retries, can cause that much.
MIN_CPU_SHARE = 0.05
MIN_BYTES_PER_SECOND = 16 * 1024


class ModelMismatch(InputError):
    pass


@dataclass(frozen=True)
class EngineRecipe:
    """A worker's settings for building its engine: the factory, whether the model may be on the Hub, and secrets."""

    pickled_factory: bytes
    uses_hub: bool
    secrets: Secrets


class Starter:
    def __init__(self, config: EngineConfig, policy: Policy, recipe: EngineRecipe) -> None:
        self._config = config
        self._policy = policy
        self._recipe = recipe
        self.identity: ModelIdentity | None = None
        """The identity of the model that the first replica found. Workers look it up, as only they may have it."""
        self.vocabulary: bytes | None = None

    async def start(self, replica: Replica) -> None:
        """Load the model on the replica. Raises a RayError, a ModelMismatch, or a TimeoutError if it hangs."""
        await _race(self._load(replica), self._watch(replica))

    async def _load(self, replica: Replica) -> None:
        await replica.set_environment(self._recipe.secrets)
        found = self.identity or await replica.identify(self._config, self._recipe.uses_hub)
        is_first = self.identity is None  # Checked after the await, since another replica may have been faster.
        identity = self.identity = self.identity or found
        if not is_first:
            await self._require_same_model(replica, identity)  # Check first, so as not to load in vain.
        await replica.start(identity.pin(self._config), self._recipe.pickled_factory)
        await self._require_same_model(replica, identity)  # Files can be replaced while they load.
        self.vocabulary = self.vocabulary or await replica.vocabulary()

    async def _require_same_model(self, replica: Replica, identity: ModelIdentity) -> None:
        found = await replica.identify(identity.pin(self._config), self._recipe.uses_hub)
        if differences := identity.differences(found):
            raise ModelMismatch(
                f"{self._config.model} on the node {replica.node_id[:8]} is not the model that the first replica "
                f"found: {', '.join(differences)}"
            )

    async def _watch(self, replica: Replica) -> None:
        """Raise a TimeoutError once no rank makes progress. CPU use alone counts only for a while: a hang may spin."""
        idle_limit, busy_limit = self._policy.start_idle_seconds, self._policy.start_busy_seconds
        interval = idle_limit / POLLS_PER_TIMEOUT
        before = Activity()
        polled_at = computed_at = moved_at = time.monotonic()
        while True:
            await asyncio.sleep(interval)
            try:
                after = await asyncio.wait_for(replica.activity(), idle_limit)
            except TimeoutError:
                raise TimeoutError(f"its process has not answered in {idle_limit:g} seconds") from None
            now = time.monotonic()
            if after.nbytes - before.nbytes > MIN_BYTES_PER_SECOND * (now - polled_at):
                moved_at = now
            if after.cpu_seconds - before.cpu_seconds > MIN_CPU_SHARE * (now - polled_at):
                computed_at = now
            before, polled_at = after, now
            if now - max(moved_at, computed_at) > idle_limit:
                raise TimeoutError(f"it has not downloaded, read or computed anything in {idle_limit:g} seconds")
            if now - moved_at > busy_limit:
                raise TimeoutError(f"it has computed for {busy_limit:g} seconds without reading or writing anything")


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run coroutines concurrently until the first one returns or raises, and cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
