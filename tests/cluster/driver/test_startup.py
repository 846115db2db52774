"""What a replica must pass before it joins, and what it is given on the way."""

import functools
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import ray

from rayform.cluster.deployment import Deployment
from rayform.params.config import EngineConfig
from tests.cluster.hub import local_hub
from tests.cluster.support import POLICY, ask, deploy, inspect, tell_state, texts
from tests.support.clusters import is_running, wait_for
from tests.support.stub import Stub

pytestmark = pytest.mark.usefixtures("private_ray")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path) as server:
        yield server


def kill_replica(deployment):
    os.kill(pid := deployment.stats().replicas[0].pid, signal.SIGKILL)
    wait_for(lambda: not is_running(pid))


def test_a_later_replica_gets_the_commits_of_the_first_and_only_the_named_secrets(hub, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not named")
    hub.commits = {"org/model": "a" * 40, "org/tokenizer": "b" * 40}
    config = EngineConfig(model="org/model", tokenizer="org/tokenizer", replicas=(0, 1), secrets=tuple(hub.variables))
    with Deployment(config, Stub(on_start=tell_state, uses_hub=True), POLICY) as deployment:
        identity = deployment.client.model_identity()
        assert (identity.commit, identity.tokenizer_commit) == ("a" * 40, "b" * 40)
        hub.commits = dict.fromkeys(hub.commits, "c" * 40)
        kill_replica(deployment)
        assert inspect(deployment, "engine.config.revision + engine.config.tokenizer_revision") == "a" * 40 + "b" * 40
        assert inspect(deployment, "__import__('os').getenv('AWS_SECRET_ACCESS_KEY')") == "None"
        assert "hf_hush" not in inspect(deployment, "__import__('ray').get_runtime_context().runtime_env")
    assert "Bearer hf_hush" in hub.tokens
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    assert not [file for file in logs.rglob("*") if file.is_file() and b"hf_hush" in file.read_bytes()]


def test_a_name_that_the_hub_lacks_is_refused_in_one_line(hub):
    config = EngineConfig(model="org/misspelt", replicas=(0, 1), secrets=tuple(hub.variables))
    with Deployment(config, Stub(uses_hub=True), POLICY) as deployment, pytest.raises(ValueError) as refusal:
        deployment.client.model_identity()
    assert str(refusal.value).startswith("cannot load the model org/misspelt: it is not a folder, and the Hugging")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("name", "shown"), [("NO_SUCH_KEY", "NO_SUCH_KEY"), ("hf_theTokenItself", "hf_...")])
def test_a_secret_that_is_not_set_is_refused(name, shown):
    with pytest.raises(ValueError, match=f"variable {shown}, which is not set"):
        deploy(secrets=(name,))


def replace_weights(engine):
    Path(engine.config.model, "model.safetensors").write_text("new")


def test_a_replica_with_other_weights_does_not_join(tmp_path):
    (tmp_path / "model.safetensors").write_text("old")
    config = EngineConfig(model=str(tmp_path))
    with Deployment(config, Stub(), POLICY) as deployment:
        (tmp_path / "model.safetensors").write_text("new")
        kill_replica(deployment)
        with pytest.raises(ValueError, match="not the model that the first replica found: the weights differ"):
            texts(deployment, [ask("mixed")])
        (tmp_path / "model.safetensors").write_text("old")
        assert texts(deployment, [ask("mended")]) == ["mended"]
    with pytest.raises(ValueError, match="the weights differ"):
        Deployment(config, Stub(on_start=replace_weights), POLICY)


def hang_in_three_ways(folder, engine):
    attempt = len(list(folder.iterdir()))
    (folder / str(os.getpid())).touch()
    if attempt == 0:
        threading.Event().wait()
    while attempt == 1:
        pass
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_start_that_waits_spins_or_freezes_ends(tmp_path, caplog):
    stub = Stub(on_start=functools.partial(hang_in_three_ways, tmp_path))
    pids = lambda: [int(file.name) for file in tmp_path.iterdir()]  # noqa: E731
    try:
        with pytest.raises(RuntimeError, match="a replica cannot start: its process has not answered in 3 seconds"):
            deploy(stub, {"start_idle_seconds": 3, "start_busy_seconds": 4})
        assert "has not downloaded, read or computed anything in 3 seconds" in caplog.messages[0]
        assert "has computed for 4 seconds without reading" in caplog.messages[1]
        wait_for(lambda: sum(map(is_running, pids())) <= 1)
    finally:
        for pid in filter(is_running, pids()):
            os.kill(pid, signal.SIGKILL)


def wait_for_download_then_compile(done, engine):
    while not done.exists():
        time.sleep(0.2)
    deadline = time.monotonic() + 4
    while time.monotonic() < deadline:
        pass


def test_a_start_that_waits_for_a_download_and_then_compiles_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    (blobs := tmp_path / "models--stub" / "blobs").mkdir(parents=True)

    def download():  # As another replica on the same node would.
        with (blobs / "weights.incomplete").open("wb", buffering=0) as file:
            for chunk in itertools.repeat(os.urandom(2**16), 90):
                file.write(chunk)
                time.sleep(0.1)
        (tmp_path / "done").touch()

    threading.Thread(target=download, daemon=True).start()
    stub = Stub(on_start=functools.partial(wait_for_download_then_compile, tmp_path / "done"))
    with deploy(stub, {"start_idle_seconds": 3}, secrets=("HF_HUB_CACHE",)) as deployment:
        assert texts(deployment, [ask("up")]) == ["up"]
    assert not caplog.messages
