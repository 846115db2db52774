"""The command line with a real model, each run in a process of its own."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.actors.engine.support import save_tiny
from tests.jobs.support import numbered, output, shard_files, write_input
from tests.support.clusters import is_running, psutil, wait_for
from tests.support.quiet import ROOT

pytestmark = pytest.mark.slow

RAYFORM = [sys.executable, "-m", "rayform", "run"]


def test_the_example_gives_typed_rows_and_a_calm_terminal(tmp_path):
    command = [*RAYFORM, ROOT / "examples/venues/job.yaml", "--output", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "12 rows: 12 valid" in done.stdout
    assert "Copper Kettle" in done.stdout
    assert all("starting" in line or "/12 rows" in line for line in done.stderr.splitlines()), done.stderr
    parsed = output(tmp_path)["parsed"]
    assert parsed.type == pa.struct(dict.fromkeys(["name", "kind", "cuisine", "city"], pa.string()))
    assert parsed[1].as_py() == {"name": "Casa Lumbre", "kind": "restaurant", "cuisine": "Mexican", "city": "Austin"}


def test_a_job_killed_midway_resumes_to_the_texts_of_an_undisturbed_one(tmp_path):
    texts = ["Is this long? " + "a 1 " * 200, None, "", "<|im_end|>" * 4, *numbered(60)["text"]]
    write_input(tmp_path, {"text": texts})
    job = [*RAYFORM, "--model", save_tiny(tmp_path / "model"), "--input", "in.parquet", "--prompt", "{text}"]
    job += ["--dtype", "float32", "--cpus-per-replica", "1", "--max-model-len", "256", "--shard-rows", "4"]
    job += ["--n", "2", "--max-tokens", "64", "--ignore-eos"]
    subprocess.run([*job, "--output", "calm"], cwd=tmp_path, check=True)

    process = subprocess.Popen([*job, "--output", "out", "--max-num-seqs", "2"], cwd=tmp_path)
    try:
        wait_for(lambda: process.poll() is not None or len(shard_files(tmp_path)) >= 2, seconds=300)
        children = psutil.Process(process.pid).children(recursive=True)
        names = {child.pid: child.name() for child in children if is_running(child.pid)}
        assert sum("Worker" in name for name in names.values()) == 2  # The engine's and the stage's.
    finally:
        process.kill()
        process.wait()
    # Ray's agents spend a minute trying to report the death. test_runtime.py waits for them.
    wait_for(lambda: not any(is_running(pid) for pid, name in names.items() if "Agent" not in name))
    committed = {path: path.stat().st_mtime_ns for path in shard_files(tmp_path)}
    assert 2 <= len(committed) < 16

    subprocess.run([*job, "--output", "out", "--replicas", "2"], cwd=tmp_path, check=True)
    resumed = output(tmp_path)
    assert resumed == pq.read_table(tmp_path / "calm")
    assert {path: path.stat().st_mtime_ns for path in committed} == committed
    rows = resumed.to_pylist()
    assert [(row["row_index"], row["sample_index"]) for row in rows] == [(i, j) for i in range(64) for j in range(2)]
    assert [row["valid"] for row in rows] == [False] * 4 + [True] * 124
    assert len({row["generated_text"] for row in rows[4:]}) == 124
    assert rows[0]["generated_text"] is None
    assert "256" in rows[0]["error"]
    assert rows[6]["num_input_tokens"] > rows[4]["num_input_tokens"] + 8  # As control tokens, they would add four.
