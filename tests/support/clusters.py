"""Real Ray clusters on this machine. Their nodes are processes, and their CPUs and GPUs only numbers."""

import contextlib
import gc
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray.autoscaler._private.fake_multi_node import node_provider as fake
from ray.cluster_utils import Cluster

from rayform.cluster.runtime import connection

import psutil  # isort: skip  # Ray bundles it, and adds it to sys.path.

OBJECT_STORE_BYTES = 150 * 2**20


def wait_for(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def live_actors(class_name):
    """The process ids of the cluster's actors of this class."""
    actors = ray._private.state.actors().values()
    return [actor["Pid"] for actor in actors if actor["State"] == "ALIVE" and actor["ActorClassName"] == class_name]


def join_private_cluster():
    """Starts one, unless this process has one already."""
    if ray.is_initialized() and not connection.is_private():
        ray.shutdown()
    connection.connect()


def falls_idle(seconds=5):
    """Whether every actor and placement group soon ends. Ray Data's own actors, which have names, may stay."""

    def is_idle():
        actors, groups = ray._private.state.actors().values(), ray.util.placement_group_table().values()
        return all(actor["State"] == "DEAD" or actor["Name"] for actor in actors) and all(
            group["state"] == "REMOVED" for group in groups
        )

    gc.collect()  # A deployment lasts as long as its client.
    try:
        return wait_for(is_idle, seconds)
    except AssertionError:
        return False


@contextlib.contextmanager
def fixed_cluster(cpus, gpus=0, **head_options):
    """A cluster that this process has joined. The yielded `Cluster` takes `add_node` and `remove_node`."""
    ray.shutdown()
    cluster = Cluster()
    try:
        add_node(cluster, cpus, gpus, **{"include_dashboard": False} | head_options)
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def add_node(cluster, cpus, gpus=0, **options):
    return cluster.add_node(num_cpus=cpus, num_gpus=gpus, object_store_memory=OBJECT_STORE_BYTES, **options)


@contextlib.contextmanager
def autoscaling_cluster(max_workers=2, cpus=1, gpus=0, idle_seconds=5):
    """Ray's real autoscaler over a head with no CPUs. Yields RAY_ADDRESS and RAY_API_SERVER_ADDRESS, as a dict."""
    ray.shutdown()
    gcs_port, dashboard_port, client_port = _free_ports(3)
    address = f"127.0.0.1:{gcs_port}"
    worker = {"CPU": cpus, "GPU": gpus, "object_store_memory": OBJECT_STORE_BYTES}
    environment = os.environ | {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
        "PYTHONUNBUFFERED": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "cluster.json"), Path(folder, "head.log")
        config.write_text(json.dumps(_autoscaler_config(address, worker, max_workers, idle_seconds)))
        command = [
            *(_linked_python(Path(folder)), "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            *("--num-cpus=0", "--num-gpus=0", f"--object-store-memory={OBJECT_STORE_BYTES}"),
            *(f"--autoscaling-config={config}", f"--port={gcs_port}", f"--ray-client-server-port={client_port}"),
            *("--include-dashboard=true", f"--dashboard-port={dashboard_port}", "--dashboard-agent-listen-port=0"),
            *("--min-worker-port=0", "--max-worker-port=0"),
        ]
        with log.open("w") as output:
            head = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            wait_for(lambda: head.poll() is not None or "Ray runtime started" in log.read_text(), seconds=240)
            assert head.poll() is None, log.read_text()
            yield {"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}"}
        finally:
            ray.shutdown()
            _stop(head)


def _linked_python(folder):
    """This interpreter by another path. Ray hands that to a shell unquoted, and a checkout's may have a space."""
    (folder / "python").symlink_to(sys.prefix)
    return folder / "python" / Path(sys.executable).relative_to(sys.prefix)


def _autoscaler_config(address, worker, max_workers, idle_seconds):
    commands = ("cluster_synced_files", "setup_commands", "head_setup_commands", "worker_setup_commands")
    return {
        "cluster_name": "local",
        "max_workers": max_workers,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            "type": "external",  # The type "fake_multinode" needs a file of defaults that Ray's wheel lacks.
            "module": f"{fake.__name__}.FakeMultiNodeProvider",
            "gcs_address": address,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
        },
        "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            fake.FAKE_HEAD_NODE_TYPE: {"resources": {}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "max_workers": max_workers},
        },
        "file_mounts": {},
        **{name: [] for name in commands},
    }


def _free_ports(count):
    """Below the range from which the system hands out ports, or one of Ray's own processes might get them first."""

    def is_free(port):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True
        return False

    return list(itertools.islice(filter(is_free, random.SystemRandom().sample(range(20_000, 32_000), 100)), count))


def _stop(head):
    """Kills the head's process group, and its descendants: workers and entry points have groups of their own."""
    descendants = psutil.Process(head.pid).children(recursive=True) if head.poll() is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(head.pid, signal.SIGKILL)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    head.wait()
    psutil.wait_procs(descendants, timeout=5)
