"""A Ray that differs from the tested one is refused. `ray.init` is a stand-in here, so no Ray starts."""

import re
import subprocess
import sys
import tomllib
from types import SimpleNamespace
from unittest import mock

import pytest
import ray

from rayform.cluster.runtime import ray_internals
from tests.support.clusters import psutil
from tests.support.quiet import ROOT

PATCHED = [
    "ray_constants.ENABLE_RAY_CLUSTER",
    "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "services.start_api_server",
    "node.Node.start_monitor",
    "node.Node.start_log_monitor",
    "worker.listen_error_messages",
    "worker._global_node",
]


@pytest.fixture
def fake_ray(monkeypatch):
    fake = mock.Mock()
    monkeypatch.setattr(ray, "init", fake.init)
    monkeypatch.setattr(ray, "shutdown", fake.shutdown)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    return fake


def refusal():
    with pytest.raises(RuntimeError) as caught:
        ray_internals.start_private({}, verbose=False)
    return str(caught.value)


@pytest.mark.parametrize("name", PATCHED)
def test_a_missing_name_is_refused_with_the_ray_that_the_package_pins(fake_ray, monkeypatch, name):
    monkeypatch.delattr(f"ray._private.{name}")
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [pin] = [each.partition("]")[2] for each in dependencies if each.startswith("ray[")]
    assert refusal().endswith(f"it has no ray._private.{name}; pip install 'ray{pin}'")
    fake_ray.init.assert_not_called()


def test_a_dashboard_that_takes_no_session_folder_is_refused(fake_ray, monkeypatch):
    monkeypatch.setattr("ray._private.services.start_api_server", lambda host: None)
    assert "takes no session_dir" in refusal()
    fake_ray.init.assert_not_called()


def test_a_ray_that_ignores_the_switch_is_refused_before_it_starts(fake_ray, monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    assert "it would listen on 192.0.2.1" in refusal()
    fake_ray.init.assert_not_called()


@pytest.mark.parametrize(
    ("address", "reason"), [("0.0.0.0", "listened on 0.0.0.0"), ("::", "listened on ::"), (None, "cloud metadata")]
)
def test_a_ray_that_came_up_otherwise_is_shut_down(fake_ray, monkeypatch, address, reason):
    """The process really listens on loopback, and only the answer about its address is changed."""
    code = "import socket; server = socket.create_server(('127.0.0.1', 0)); print(flush=True); input()"
    real = psutil.Process.net_connections

    def moved(process):
        return [each._replace(laddr=each.laddr._replace(ip=address or each.laddr.ip)) for each in real(process)]

    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            node = SimpleNamespace(all_processes={"gcs_server": [SimpleNamespace(process=server)]})
            monkeypatch.setattr("ray._private.worker._global_node", node)
            monkeypatch.setattr(psutil.Process, "net_connections", moved)
            assert reason in refusal()
        finally:
            server.kill()
    fake_ray.shutdown.assert_called_once()


def test_no_other_module_knows_a_private_name_of_rays():
    private = re.compile(r"\bray(\.\w+)*\.(_[a-z]|core\b|experimental\b|dashboard\b)|from ray\S* import .*\b_[a-z]")
    files = [file for top in ("actors", "cluster", "jobs", "params", "rayform") for file in (ROOT / top).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_internals.py"]
