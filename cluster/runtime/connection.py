"""Starts a private, local Ray, or joins an existing cluster."""

import contextlib
import logging
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...params.errors import InputError, RunError
from ...params.wire import describe
from . import ray_internals

logger = logging.getLogger("rayform")

PRIVATE_LABEL = "rayform-private"

_lock = threading.Lock()
_connected_pid: int | None = None


def connect() -> None:
    """Connect to the Ray that is already initialized or that RAY_ADDRESS names, or else start a private one.

    A private Ray stops when this process ends.
    """
    global _connected_pid
    if ray_internals.is_ray_client():
        raise InputError("rayform does not run under Ray Client (ray://); run this on a node, or submit a job")
    if ray.is_initialized() and _connected_pid not in (None, os.getpid()):
        raise RunError("Ray cannot be used in a fork of a process that uses it; use the 'spawn' start method")
    with _lock:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local")
            if "://" in address:
                raise InputError(f"RAY_ADDRESS must be auto or host:port, got {address}; from afar, submit a job")
            with _own_sigterm_handler():
                _on_lasting_thread(_start_private if address in ("", "local") else lambda: _join(address))
        _connected_pid = os.getpid()


def is_private() -> bool:
    """Tell whether rayform started the Ray that this process is connected to."""
    return any(PRIVATE_LABEL in node["Labels"] for node in ray.nodes())


def is_local() -> bool:
    """Tell whether replicas would run on rayform's private Ray, whether or not that has started yet."""
    return is_private() if ray.is_initialized() else os.environ.get("RAY_ADDRESS", "") in ("", "local")


def driver_options() -> dict[str, Any]:
    """Return Ray options that pin an actor or task to this node and reserve no CPU.

    Pinning keeps it from stopping an autoscaler from removing other nodes.
    """
    node_id = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def cause_of(error: RayError) -> str:
    """Return a one-line reason why a Ray call failed, without Ray's traceback."""
    if isinstance(error, RayTaskError):
        return str(error.cause)
    return "the node ran out of memory" if isinstance(error, OutOfMemoryError) else "its process or node died"


def _join(address: str) -> None:
    try:
        ray_internals.init(address=address, verbose=logger.isEnabledFor(logging.DEBUG))
    except (ConnectionError, ValueError) as error:
        raise ConnectionError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {describe(error)}") from None


def _start_private() -> None:
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not (Path.home() / ".ray" / "auth_token").exists():
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Otherwise Ray would write that file.
    ray_internals.start_private({PRIVATE_LABEL: "true"}, verbose=logger.isEnabledFor(logging.DEBUG))


def _on_lasting_thread(function: Callable[[], None]) -> None:
    """Run `function` on a thread that never exits, because Linux kills Ray's processes with their starting thread."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="rayform-ray", daemon=True).start()
    done.result()


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler after the block, since the one that Ray installs prints a native stack trace."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
