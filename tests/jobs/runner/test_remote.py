"""Jobs whose files or cluster are elsewhere: an S3 server and Ray clusters that the tests start."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from moto.server import ThreadedMotoServer
from pyarrow import fs
from ray.job_submission import JobSubmissionClient

from rayform import BatchJob
from rayform.jobs.runner import runner
from tests.actors.engine.support import save_tiny
from tests.jobs.runner.support import Engines, in_this_process
from tests.jobs.support import MODEL, YES_OR_NO, numbered, output, plan, run, write_input
from tests.support.clusters import add_node, autoscaling_cluster, fixed_cluster, wait_for


@pytest.fixture
def s3(monkeypatch):
    """A file system with an empty bucket, and a function from a path in it to its URI."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    options = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
    filesystem, _ = fs.FileSystem.from_uri(f"s3://key:hush@bucket{options}&allow_bucket_creation=true")
    filesystem.create_dir("bucket")
    filesystem.delete_dir_contents("bucket")  # The servers of one process share their objects.
    yield filesystem, lambda path: f"s3://key:hush@{path}{options}"
    server.stop()


def test_answers_are_reused_from_an_output_on_s3_also_by_another_machine(s3, tmp_path, run_here):
    def elsewhere(client, engine, assignment):
        for answers in assignment.earlier.values():
            answers.close()
            shutil.rmtree(answers.scratch)
        yield from in_this_process(client, engine, pickle.loads(pickle.dumps(assignment)))

    old = s3[1]("bucket/old")
    write_input(tmp_path, {"text": list("abcd")})
    run_here(input=tmp_path / "in.parquet", output=old)
    write_input(tmp_path, {"text": list("xdcba")})
    job = plan(tmp_path, reuse=old, sampling_params={"max_tokens": 4})
    assert runner.run(job, use_tqdm=False, client=Engines(), pool=elsewhere).reused_rows == 4
    assert [text[0] for text in output(tmp_path)["generated_text"].to_pylist()] == list("xdcba")


@pytest.mark.slow
def test_a_job_on_s3_resumes_on_a_cluster_whose_cpus_its_replicas_take(s3, tmp_path):
    filesystem, uri = s3
    for name in "ab":
        pq.write_table(pa.table(numbered(4)), f"bucket/in/{name}.parquet", filesystem=filesystem)
    job = {"input": uri("bucket/in/*.parquet"), "output": uri("bucket/out"), "shard_rows": 3}
    with fixed_cluster(cpus=2):
        assert run(tmp_path, engine={"replicas": 2, "cpus_per_replica": 1}, **job).valid == 8
        filesystem.delete_file("bucket/out/part-000001.parquet")
        assert run(tmp_path, **job).resumed_rows == 5
    assert pq.read_table("bucket/out", filesystem=filesystem)["row_index"].to_pylist() == list(range(8))
    assert len(filesystem.get_file_info(fs.FileSelector("bucket/out"))) == 6
    for change, message in [
        ({"limit": 1}, "s3://bucket/out is that of another job"),
        ({"input": uri("lost/in")}, "lost/in"),
    ]:
        with pytest.raises(ValueError, match=message) as refusal:
            plan(tmp_path, **job | change)
        assert "hush" not in str(refusal.value)


@pytest.mark.slow
def test_shards_on_s3_run_on_several_nodes_and_survive_the_death_of_one(s3, tmp_path):
    filesystem, uri = s3
    pq.write_table(pa.table(numbered(120)), "bucket/in.parquet", filesystem=filesystem)

    def parts():
        files = filesystem.get_file_info(fs.FileSelector("bucket/out", allow_not_found=True))
        return {int(file.base_name[5:11]) for file in files if file.base_name.startswith("part-")}

    def shard_nodes():
        actors = ray._private.state.actors(actor_state_name="ALIVE").values()
        return {actor["Address"]["NodeID"] for actor in actors if "ShardFeeder" in actor["ActorClassName"]}

    job = {"input": uri("bucket/in.parquet"), "output": uri("bucket/out"), "shard_rows": 1}
    with fixed_cluster(cpus=0) as cluster, ThreadPoolExecutor() as threads:
        workers = [add_node(cluster, cpus=1) for _ in range(2)]
        running = threads.submit(run, tmp_path, engine={"replicas": 2, "cpus_per_replica": 1, "max_num_seqs": 1}, **job)
        wait_for(lambda: running.done() or {0, 60} <= parts(), seconds=300)
        assert shard_nodes() == {node.node_id for node in workers}
        cluster.remove_node(workers[1], allow_graceful=False)
        assert not set(range(60)) <= parts() and not set(range(60, 120)) <= parts()
        assert running.result().valid == 120
    rows = pq.read_table("bucket/out", filesystem=filesystem)
    assert rows["row_index"].to_pylist() == list(range(120))
    assert rows["text"].to_pylist() == numbered(120)["text"]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH")
        with autoscaling_cluster(max_workers=2) as addresses:
            yield addresses


def test_a_submitted_job_takes_a_cluster_from_no_workers_to_two_and_back(cluster, tmp_path):
    def workers():
        return sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())

    write_input(tmp_path, numbered(48))
    model = save_tiny(tmp_path / "model")
    prompt = """$(touch hit) ${HOME:-} `id` "it's" é {text}"""
    command = [sys.executable, "-m", "rayform", "submit", "--address", cluster["RAY_API_SERVER_ADDRESS"]]
    command += ["--model", "model", "--input", "in.parquet", "--output", "out", "--prompt", prompt]
    command += ["--choice", "yes", "--choice", "no", "--replicas", "0:2", "--max-num-seqs", "4"]
    command += ["--dtype", "float16"]  # It runs on plain torch, so the uploaded copy need not compile its kernels.
    ray.init(address=cluster["RAY_ADDRESS"])
    assert workers() == 0
    job_id = subprocess.check_output([*command, "--no-wait"], cwd=tmp_path, text=True).strip()
    jobs = JobSubmissionClient(cluster["RAY_API_SERVER_ADDRESS"])
    try:
        wait_for(lambda: workers() == 2, seconds=300)
        wait_for(lambda: jobs.get_job_status(job_id).is_terminal(), seconds=300)
    finally:
        print(jobs.get_job_logs(job_id))  # pytest shows it if the test fails.
    assert (tmp_path / "out" / "_SUCCESS").exists()
    wait_for(lambda: workers() == 0)
    assert output(tmp_path)["row_index"].to_pylist() == list(range(48))
    assert set(output(tmp_path)["parsed"].to_pylist()) <= {"yes", "no"}

    # The job that ran there is the very job that was described here.
    same = {
        "model": model,
        "prompt": prompt,
        "engine": {"dtype": "float16"},
        "sampling_params": {"structured_outputs": YES_OR_NO["structured_outputs"]},
    }
    assert plan(tmp_path, **same).folder.finished_shards() == {0}

    refused = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    )
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert "refused the token" in refused.stderr


def test_a_submitted_job_tells_its_status_log_and_cause(cluster, tmp_path):
    job = BatchJob(model=MODEL, input=tmp_path / "in.parquet", output=tmp_path / "out", prompt="{text}")
    failing = job.submit(cluster["RAY_API_SERVER_ADDRESS"])
    with pytest.raises(ValueError, match=rf"{failing.id} failed: found no .*in\.parquet"):
        failing.wait()
    assert failing.status() == "FAILED"
    assert "in.parquet" in failing.logs()

    write_input(tmp_path, numbered(1000))
    stopped = job.submit(cluster["RAY_API_SERVER_ADDRESS"])
    wait_for(lambda: stopped.status() == "RUNNING")
    stopped.stop()
    assert stopped.wait() == "STOPPED"
