"""Secrets reach a cluster that has none of its own, and show nowhere on it."""

import os
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from moto.server import ThreadedMotoServer
from pyarrow import fs
from ray.job_submission import JobSubmissionClient
from werkzeug.serving import WSGIRequestHandler

from rayform import BatchJob
from rayform.jobs.runner.job_secrets import KEY_FILE_VARIABLE, JobSecrets
from rayform.jobs.runner.settings import Settings
from tests.cluster.hub import local_hub
from tests.jobs.support import numbered, run
from tests.support.clusters import autoscaling_cluster

AWS_KEYS = {"AWS_ACCESS_KEY_ID": "submitter", "AWS_SECRET_ACCESS_KEY": "aws_hush"}


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("HF_HUB_OFFLINE", "1")
        with autoscaling_cluster(max_workers=1, idle_seconds=120) as addresses:
            ray.init(address=addresses["RAY_ADDRESS"])
            yield addresses["RAY_API_SERVER_ADDRESS"]


@pytest.fixture
def s3(cluster, monkeypatch):
    """The query of its URIs, and the key that each request was signed with."""
    keys, serve = [], WSGIRequestHandler.run_wsgi

    def record(handler):
        keys.append((handler.command, handler.headers.get("Authorization", "").partition("=")[2].partition("/")[0]))
        serve(handler)

    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", record)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    query = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
    filesystem, _ = fs.FileSystem.from_uri(f"s3://owner:key@secret{query}&allow_bucket_creation=true")
    filesystem.create_dir("secret")
    pq.write_table(pa.table(numbered(4)), "secret/in.parquet", filesystem=filesystem)
    keys.clear()
    yield query, keys
    server.stop()


def traces(address):
    """Where the cluster shows a secret: in its listing of jobs, its logs and packages, or its store."""
    session = Path(ray._private.worker._global_node.get_session_dir_path())
    places = {str(file): file.read_bytes() for file in session.rglob("*") if file.is_file()}
    places["jobs"] = repr(JobSubmissionClient(address).list_jobs()).encode()
    store = ray.experimental.internal_kv
    places |= {key: store._internal_kv_get(key) for key in store._internal_kv_list("gcs://")}
    assert any("logs/job-driver" in str(name) or "logs/worker" in str(name) for name in places)
    return [name for name, data in places.items() if b"_hush" in data]


def test_a_job_on_a_joined_cluster_reads_and_writes_with_the_callers_keys(cluster, s3, tmp_path, monkeypatch):
    query, keys = s3
    for name, value in AWS_KEYS.items():
        monkeypatch.setenv(name, value)
    places = {"input": f"s3://secret/in.parquet{query}", "output": f"s3://secret/out{query}"}
    assert run(tmp_path, engine={"secrets": list(AWS_KEYS)}, **places).valid == 4
    assert {key for _, key in keys} == {"submitter"}
    filesystem, _ = fs.FileSystem.from_uri(places["output"])
    for file in filesystem.get_file_info(fs.FileSelector("secret/out")):
        assert not file.is_file or b"_hush" not in filesystem.open_input_stream(file.path).read()
    assert not traces(cluster)


def test_a_submitted_job_takes_its_secrets_to_the_workers(cluster, s3, tmp_path, monkeypatch):
    query, keys = s3
    with local_hub(monkeypatch, tmp_path) as hub:
        places = {"input": f"s3://in-uri:uri_hush@secret/in.parquet{query}", "output": tmp_path / "out"}
        job = BatchJob(model="org/lost", prompt="{text}", engine={"secrets": list(hub.variables)}, **places)
        submitted = job.submit(cluster)
        keys.clear()
        with pytest.raises(ValueError, match="cannot load the model org/lost"):
            submitted.wait()
    assert "Bearer hf_hush" in hub.tokens
    assert {key for _, key in keys} == {"in-uri"}
    assert not traces(cluster)


def test_a_key_file_travels_and_leaves_no_file(tmp_path, monkeypatch):
    (key := tmp_path / "key.json").write_text("private")
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(key))
    job = {"model": "m", "input": "in", "output": "out", "prompt": "{a}", "engine": {"secrets": [KEY_FILE_VARIABLE]}}
    secrets = JobSecrets.of(Settings.from_arguments(job))
    key.unlink()
    with mock.patch.dict(os.environ), secrets.installed({}):
        assert (copy := Path(os.environ[KEY_FILE_VARIABLE])).read_text() == "private"
        assert copy.stat().st_nlink == 0
    with pytest.raises(ValueError, match=f"cannot read the file that {KEY_FILE_VARIABLE} names: No such"):
        JobSecrets.of(Settings.from_arguments(job))


def test_the_keys_of_a_folder_of_images_stay_out_of_the_package():
    engine = {"allowed_local_media_path": "s3://key:hunter2@bucket/scans"}
    settings = Settings.from_arguments({"model": "m", "input": "in", "output": "out", "prompt": "a", "engine": engine})
    secrets, arguments = JobSecrets.of(settings), settings.as_arguments()
    assert "hunter2" not in str(secrets.hide(arguments))
    with secrets.installed(secrets.hide(arguments)) as restored:
        assert restored == arguments
