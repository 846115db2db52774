"""Starting a private Ray, or joining the one that is there."""

import contextlib
import inspect
import logging
import os
import secrets
import signal
import site
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...params.wire import describe

logger = logging.getLogger("rayform")

PRIVATE_LABEL = "rayform-private"
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Workers share this process's packages.
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # How often Ray's agent surveys the machine.
}
PRIVATE_SETTINGS = {
    "worker_niceness": 0,
    # Each of Ray's timers interrupts an engine that uses every core, and these serve a dashboard or other nodes.
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "raylet_report_resources_period_milliseconds": 1000,
    "raylet_check_gc_period_milliseconds": 1000,
    "kill_idle_workers_interval_ms": 1000,
    "local_fs_monitor_interval_ms": 1000,
    "memory_monitor_refresh_ms": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
}

_lock = threading.Lock()
_connected_pid: int | None = None


def connect() -> None:
    """Joins the Ray that is initialised or that RAY_ADDRESS names. Otherwise starts one that ends with the process."""
    global _connected_pid
    if ray.is_initialized() and _connected_pid not in (None, os.getpid()):
        raise RuntimeError("Ray cannot be used in a fork of a process that uses it; use the 'spawn' start method")
    with _lock:
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS", "local")
            if "://" in address:
                raise ValueError(f"RAY_ADDRESS must be auto or host:port, got {address}; from afar, submit a job")
            with _own_sigterm_handler():
                _on_lasting_thread(_start_private if address in ("", "local") else lambda: _join(address))
        _connected_pid = os.getpid()


def is_private() -> bool:
    """Whether rayform started the Ray that this process is connected to."""
    return any(PRIVATE_LABEL in node["Labels"] for node in ray.nodes())


def driver_options() -> dict[str, Any]:
    """Options for an actor or task that holds no CPU and stays on this node, where it keeps no other node up."""
    node_id = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def cause_of(error: RayError) -> str:
    """One line on why a call failed, without Ray's traceback."""
    if isinstance(error, RayTaskError):
        return str(error.cause)
    return "the node ran out of memory" if isinstance(error, OutOfMemoryError) else "its process or node died"


def _init(**options: Any) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        ray.init(**options)
        return
    # That listener prints a paragraph on standard output for each worker that dies, whatever the options say.
    with mock.patch.object(worker, "listen_error_messages", lambda *_: None):
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


def _join(address: str) -> None:
    try:
        _init(address=address)
    except (ConnectionError, ValueError) as error:
        raise ConnectionError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {describe(error)}") from None


def _start_private() -> None:
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not (Path.home() / ".ray" / "auth_token").exists():
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Or Ray would write that file.
    # One machine has nothing to autoscale, and the workers' logs are in files all the same.
    unneeded = ["start_monitor"] if logger.isEnabledFor(logging.DEBUG) else ["start_monitor", "start_log_monitor"]
    with (
        _environment(PRIVATE_ENVIRONMENT),
        # Ray read two of those variables when it was imported.
        mock.patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        mock.patch.object(services, "start_api_server", _without_cloud_probe(services.start_api_server)),
        mock.patch.multiple(Node, **dict.fromkeys(unneeded, mock.DEFAULT)),
    ):
        labels, settings = {PRIVATE_LABEL: "true"}, dict(PRIVATE_SETTINGS)
        _init(address="local", include_dashboard=False, labels=labels, _system_config=settings)


def _without_cloud_probe(start_api_server: Callable[..., Any]) -> Callable[..., Any]:
    """That process asks cloud metadata services where it runs, unless its home holds a cluster file."""

    def start(*args: Any, **kwargs: Any) -> Any:
        home = inspect.signature(start_api_server).bind(*args, **kwargs).arguments["session_dir"]
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        user_packages = site.getuserbase()  # Python looks for them in the home.
        with _environment({"HOME": home, "PYTHONUSERBASE": user_packages}):
            return start_api_server(*args, **kwargs)

    return start


def _on_lasting_thread(function: Callable[[], None]) -> None:
    """Linux ends Ray's processes with the thread that started them, so that one must last as long as the process."""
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
    """Undoes Ray's handler, which prints a native stack trace."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
