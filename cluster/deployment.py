"""Starts and stops a running model: its driver actor and the driver's replicas."""

import contextlib
import copy
import logging
import queue
import threading
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import cloudpickle
import msgspec
import ray

from ..actors.worker import EngineFactory, real_engine
from ..params import wire
from ..params.config import EngineConfig
from ..params.outputs import Stats
from .client import Client, result
from .driver.actor import Driver
from .driver.policy import Policy
from .driver.startup import EngineRecipe
from .runtime import connection, placement
from .runtime.secrets import Secrets

logger = logging.getLogger("rayform")

MAX_OPEN_CALLS = 100_000  # Each run keeps two calls to the driver open.


class Deployment:
    """A model running on Ray, with a `client` that sends it requests.

    It runs until `shutdown` is called, the process ends, or its `client` is garbage-collected.
    """

    def __init__(
        self, config: EngineConfig, engine_factory: EngineFactory | None = None, policy: Policy | None = None
    ) -> None:
        """Start the driver, and wait until the minimum number of replicas is ready.

        `engine_factory` and `policy` are for tests. With a factory, the model is looked up on the Hugging Face Hub only
        if the factory sets `uses_hub`.
        """
        secrets = Secrets.read(config.secrets)
        connection.connect()
        self.config = placement.resolve(with_absolute_paths(config), placement.Capacity.of_cluster())
        actor = ray.remote(Driver).options(max_concurrency=MAX_OPEN_CALLS, **connection.driver_options())
        uses_hub = engine_factory is None or getattr(engine_factory, "uses_hub", False)
        recipe = EngineRecipe(cloudpickle.dumps(engine_factory or real_engine), uses_hub, secrets)
        policy = policy or Policy(starts_compiler_early=engine_factory is None)
        driver = actor.remote(self.config, policy, recipe, logger.getEffectiveLevel())
        self.client = Client(driver, self.config, secrets, policy)
        self._group_prefix = placement.group_prefix(driver)
        self._monitor = DriverMonitor(driver, copy.copy(self.client))
        weakref.finalize(self.client, self._monitor.request_stop).atexit = False  # At exit, Ray ends the job's actors.
        try:
            self._monitor.start()
            result(self.client.call("start"))
        except BaseException:
            self.shutdown()
            raise

    def stats(self) -> Stats:
        return self.client.stats()

    def shutdown(self) -> None:
        """Stop the driver, its replicas and its compilers. Ray itself keeps running."""
        self._monitor.request_stop()
        if self._monitor.is_alive():
            self._monitor.join()
        if self.client.is_connected:
            # If the driver died, its placement groups would last until the Ray job ends.
            placement.remove_groups(self._group_prefix)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class DriverMonitor(threading.Thread):
    """A thread that logs the driver's notices in this process, and shuts the driver down after `request_stop`."""

    def __init__(self, driver: Any, client: Client) -> None:
        super().__init__(name="rayform-monitor", daemon=True)
        self._driver = driver
        self._client = client
        self._events: queue.SimpleQueue[Future[list[wire.Notice]] | None] = queue.SimpleQueue()

    def request_stop(self) -> None:
        """Ask the thread to shut the driver down. This takes no lock, so a finalizer may call it."""
        self._events.put(None)

    def run(self) -> None:
        with contextlib.suppress(RuntimeError, ray.exceptions.RayError):  # The driver, or Ray, has gone already.
            while True:
                # Avoid `ray.get`: if Ray shuts down while a thread is inside it, the whole process exits.
                self._client.call("notices").future().add_done_callback(self._events.put)
                if (notices := self._events.get()) is None:
                    break
                _log(notices.result())
            last = self._client.call("shutdown").future().result()
            while not self._events.empty():
                if (notices := self._events.get()) is not None:
                    _log(notices.result())
            _log(last)
            if self._client.is_connected:
                ray.kill(self._driver)


def _log(notices: list[wire.Notice]) -> None:
    for level, message in notices:
        logger.log(level, "%s", message)


def with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """Make local model and tokenizer folders absolute, since workers do not share this process's working directory."""
    names = {"model": config.model, "tokenizer": config.tokenizer}
    folders = {field: str(Path(name).resolve()) for field, name in names.items() if name and Path(name).is_dir()}
    return msgspec.structs.replace(config, **folders)
