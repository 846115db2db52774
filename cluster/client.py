"""The client through which callers send requests to the driver actor, and receive their outputs."""

import copy
import itertools
import uuid
from collections.abc import Generator, Iterable
from typing import Any

import msgspec
import numpy as np
import ray
from ray.exceptions import RayActorError, RayTaskError

from ..actors.engine.models.identity import ModelIdentity
from ..params import wire
from ..params.attachments import Attachment, Holdings
from ..params.config import EngineConfig
from ..params.errors import RunError
from ..params.lora import Adapter
from ..params.outputs import RequestOutput, Stats
from ..params.requests import Request
from .driver.actor import SHUT_DOWN
from .driver.policy import Policy, max_running
from .packing import pack
from .runtime import ray_internals
from .runtime.secrets import Secrets

SUBMISSION_SIZE = 512
MAX_WINDOW_BYTES = 4 * 2**30


class Client:
    """Sends requests to a deployment's driver, and yields their outputs. It can be pickled, and is thread-safe."""

    def __init__(self, driver: Any, config: EngineConfig, secrets: Secrets, policy: Policy) -> None:
        self.secrets = secrets
        """The secret environment variables, for the processes that read a job's input and write its output."""
        self._driver = driver
        self._session = ray_internals.session_name()
        # Twice what the replicas hold, so that the driver always has their next batch.
        self._window = max(4 * max_running(config) * config.replica_range[1], 2 * SUBMISSION_SIZE)
        self._window_bytes = min(policy.replica_attached_bytes * (config.replica_range[1] + 1), MAX_WINDOW_BYTES)
        self._adapter: Adapter | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"secrets": Secrets()}  # A pickle may end up anywhere, so drop the secrets.

    def run(
        self, requests: Iterable[Request | RequestOutput], expected: int | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Run the requests, and yield their outputs as they arrive, each with its request's position as `request_id`.

        Requests are read lazily, a bounded number and bounded bytes ahead. An exhausted iterator is polled again after
        each output. Closing the generator aborts the remaining requests.

        A bad request yields a failed output, and a RequestOutput among `requests` is passed through. An exception means
        that no request can run. `expected` is the number of rows in the whole job, a hint for scaling.
        """
        run_id = uuid.uuid4().hex
        unread = enumerate(map(self._adapted, requests) if self._adapter else requests)
        submitted = lease = None
        open_requests = 0
        stored: Holdings[Attachment] = Holdings()
        try:
            while True:
                while open_requests + SUBMISSION_SIZE <= self._window and stored.nbytes < self._window_bytes:
                    submission, attached, failures = pack(itertools.islice(unread, SUBMISSION_SIZE), expected or 0)
                    if not (submission.requests or failures):
                        break
                    if submission.requests:
                        lease = lease or [self.call("hold", run_id)]  # Ray does not wait for a ref in a list.
                        attached = {place: stored.hold(place, each, self._store) for place, each in attached.items()}
                        data = msgspec.msgpack.encode(submission)
                        submitted = self.call("submit", run_id, data, attached, lease, submitted)
                        open_requests += len(submission.requests)
                    yield from failures
                if not open_requests:
                    return
                for position, data in result(self.call("collect", run_id, submitted)):
                    output = wire.decode_output(data)
                    output.request_id = str(position)
                    if output.finished:
                        open_requests -= 1
                        stored.release(position)
                    yield output
        finally:
            if submitted is not None and self.is_connected:
                self.call("close", run_id, submitted)

    def share(self, adapter: Adapter) -> Adapter:
        """Put a LoRA adapter's bytes in Ray's object store, and return an adapter that refers to them.

        They are stored as an array, which the workers of a node can read without copying.
        """
        self._check_connected()
        return msgspec.structs.replace(adapter, data=ray.put(np.frombuffer(adapter.data, np.uint8)))

    def with_adapter(self, adapter: Adapter) -> "Client":
        """Return a copy of this client that runs every request with `adapter`, which must come from `share`."""
        client = copy.copy(self)
        # The deployment stops when this client is garbage-collected, so the copy keeps a reference to it.
        vars(client).update(secrets=self.secrets, _adapter=adapter, _original=self)
        return client

    def model_identity(self, expected: int = 1) -> ModelIdentity:
        """Return the identity of the model that the replicas run, waiting until one is ready.

        If there are no replicas, this starts as many as `expected` requests need.
        """
        identity: ModelIdentity = result(self.call("model_identity", expected))
        return identity

    def stats(self) -> Stats:
        stats: Stats = result(self.call("stats"))
        return stats

    def reset_prefix_cache(self) -> None:
        result(self.call("reset_prefix_cache"))

    def wait_for_interrupt(self, seconds: float) -> None:
        """Return after `seconds`, or as soon as any client calls `interrupt`."""
        result(self.call("wait_for_interrupt", seconds))

    def interrupt(self, seconds: float) -> None:
        """Wake the clients in `wait_for_interrupt`, and wait up to `seconds` until they are all back in it."""
        result(self.call("interrupt", seconds))

    def backlog(self) -> int:
        """Return how many requests, of all clients, are waiting or running."""
        count: int = result(self.call("backlog"))
        return count

    @property
    def is_connected(self) -> bool:
        return ray.is_initialized() and ray_internals.session_name() == self._session

    def call(self, method: str, *arguments: Any) -> "ray.ObjectRef[Any]":
        self._check_connected()
        reference: ray.ObjectRef[Any] = getattr(self._driver, method).remote(*arguments)
        return reference

    def _adapted(self, request: Request | RequestOutput) -> Request | RequestOutput:
        return msgspec.structs.replace(request, adapter=self._adapter) if isinstance(request, Request) else request

    def _store(self, attachment: Attachment) -> Attachment:
        if isinstance(attachment.reference, ray.ObjectRef):
            return attachment
        self._check_connected()
        return attachment._replace(reference=ray.put(attachment.reference))

    def _check_connected(self) -> None:
        # Without this check, a call after `ray.shutdown()` would start a new Ray with Ray's own defaults.
        if not self.is_connected:
            raise RunError(SHUT_DOWN)


def result(reference: "ray.ObjectRef[Any]") -> Any:
    """Wait for a call to the driver and return its result, or raise its error without Ray's wrapping."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        raise error.cause from None
    except RayActorError:
        raise RunError(f"{SHUT_DOWN}, or its driver has died") from None
