"""All of rayform's uses of Ray's private APIs. Each name is looked up on use, and a missing one is a clear error."""

import contextlib
import inspect
import ipaddress
import logging
import os
import pkgutil
import site
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from ...params.errors import RunError

TESTED_RAY = ">=2.53,<2.62"
JOBS_CLIENT_LOGGER = "ray.dashboard.modules.dashboard_sdk"

PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Workers share this process's packages.
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # How often Ray's agent collects machine statistics.
}
PRIVATE_SETTINGS = {
    "worker_niceness": 0,
    # Ray's timers interrupt an engine that uses every core, and these only serve a dashboard or other nodes.
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "raylet_report_resources_period_milliseconds": 1000,
    "raylet_check_gc_period_milliseconds": 1000,
    "kill_idle_workers_interval_ms": 1000,
    "local_fs_monitor_interval_ms": 1000,
    "memory_monitor_refresh_ms": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
}

_CLUSTER_SWITCH = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
_UV_SWITCH = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_START_DASHBOARD = "ray._private.services.start_api_server"
_START_AUTOSCALER = "ray._private.node.Node.start_monitor"
_START_LOG_MONITOR = "ray._private.node.Node.start_log_monitor"
_ERROR_LISTENER = "ray._private.worker.listen_error_messages"
_NODE = "ray._private.worker._global_node"


def init(*, verbose: bool, **options: Any) -> None:
    if verbose:
        ray.init(**options)
        return
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)  # Older releases print it.
    # Ray's error listener prints a paragraph to standard output for each worker that dies, whatever the options.
    with _patch(_ERROR_LISTENER, lambda *_: None):
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


def start_private(labels: dict[str, str], *, verbose: bool) -> None:
    """Start a local Ray that listens only on loopback and contacts no other host, or raise a RunError."""
    _find(_NODE)
    with (
        _environment(PRIVATE_ENVIRONMENT),
        # Ray already read two of those variables at import, so patch its copies too.
        _patch(_CLUSTER_SWITCH, False),
        _patch(_UV_SWITCH, False),
        _without_cloud_probe() as dashboard_homes,
        # One machine has nothing to autoscale, and workers write their log files without the log monitor.
        _patch(_START_AUTOSCALER, mock.Mock()),
        contextlib.nullcontext() if verbose else _patch(_START_LOG_MONITOR, mock.Mock()),
    ):
        if not _is_loopback(address := ray.util.get_node_ip_address()):
            raise _unfit(f"it would listen on {address}, and not on loopback only")
        settings = dict(PRIVATE_SETTINGS)
        init(verbose=verbose, address="local", include_dashboard=False, labels=labels, _system_config=settings)
    try:
        if exposed := [address for address in _listening_addresses() if not _is_loopback(address)]:
            raise _unfit(f"it listened on {exposed[0]}, and not on loopback only")
        if not dashboard_homes:
            raise _unfit("it cannot be kept from asking cloud metadata services where it runs")
    except BaseException:
        ray.shutdown()
        raise


def is_ray_client() -> bool:
    """Tell whether this process is connected through Ray Client (ray://)."""
    return bool(_find("ray.util.client.ray.is_connected")())


def session_name() -> str:
    """Return Ray's session name, which tells this cluster from an earlier one. Only newer Ray has a public call."""
    return str(_find("ray._private.worker.global_worker").node.session_name)


def actor_id(actor: Any) -> str:
    return str(actor._actor_id.hex())


def has_autoscaler() -> bool:
    """Tell whether the cluster autoscales, by its nodes' instance ids, which only `ray up` and KubeRay assign."""
    return any(node.instance_id for node in _cluster_status().cluster_resource_state.node_states)


def is_refused_by_autoscaler(group_id: str) -> bool:
    """Tell whether the autoscaler cannot add a node for this placement group: no type fits, or it is at its limit."""
    refused = _cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(request.details.startswith(group_id) for request in refused)


def deposit(jobs_client: Any, name: str, data: bytes) -> None:
    """Upload a job's secrets to the head node's memory, as a package that no job lists. Ray drops it in ten minutes."""
    _find("ray.job_submission.JobSubmissionClient._do_request")
    # The GET starts the package's expiry timer. A redirect would send the data to a host that the user has not named.
    for method, body, expected in (("GET", None, 404), ("PUT", data, 200)):
        reply = jobs_client._do_request(method, f"/api/packages/gcs/{name}.zip", data=body, allow_redirects=False)
        if reply.status_code != expected:
            raise ConnectionError(f"uploading the job's secrets failed with HTTP status {reply.status_code}")


def withdraw(name: str) -> bytes | None:
    """Fetch and delete the data that `deposit` uploaded, from inside the submitted job. Return None if it is gone."""
    store, key = _find("ray._raylet.GcsClient")(address=os.environ["RAY_ADDRESS"]), f"gcs://{name}.zip".encode()
    data: bytes | None = store.internal_kv_get(key, namespace=None)
    store.internal_kv_del(key, del_by_prefix=False, namespace=None)
    return data


def _cluster_status() -> Any:
    reply = _find("ray.experimental.internal_kv.internal_kv_get_gcs_client")().get_cluster_status(timeout_s=60)
    return _find("ray.core.generated.autoscaler_pb2.GetClusterStatusReply").FromString(reply)


@contextlib.contextmanager
def _without_cloud_probe() -> Iterator[list[str]]:
    """Keep Ray's dashboard process from querying cloud metadata services, and yield the home folders given to it.

    The process skips those queries if its home folder holds a cluster config file.
    """
    start_dashboard, homes = _find(_START_DASHBOARD), []
    signature = inspect.signature(start_dashboard)
    if "session_dir" not in signature.parameters:
        raise _unfit(f"{_START_DASHBOARD} takes no session_dir")

    def start(*args: Any, **kwargs: Any) -> Any:
        homes.append(home := signature.bind(*args, **kwargs).arguments["session_dir"])
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        user_packages = site.getuserbase()  # Python derives this from HOME, which is about to change.
        with _environment({"HOME": home, "PYTHONUSERBASE": user_packages}):
            return start_dashboard(*args, **kwargs)

    with _patch(_START_DASHBOARD, start):
        yield homes


def _listening_addresses() -> list[str]:
    """Return the IP addresses on which Ray's processes listen, according to the operating system."""
    psutil = _find("ray._private.services.psutil")
    addresses = []
    for started in (each for kind in _find(f"{_NODE}.all_processes").values() for each in kind):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(started.process.pid)
            for process in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    addresses += [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
    return addresses


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _unfit(f"it has no {name}") from None


def _patch(name: str, value: object) -> contextlib.AbstractContextManager[object]:
    _find(name)
    return mock.patch(name, value)


def _unfit(reason: str) -> RunError:
    return RunError(f"rayform cannot use Ray {ray.__version__}: {reason}; pip install 'ray{TESTED_RAY}'")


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
