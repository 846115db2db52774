"""Quotes, long texts and calibration in jobs and datasets, on real Ray with a tiny model on two replicas."""

import json
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray.data

from rayform import LLM, BatchJob
from tests.actors.engine.support import save_tiny
from tests.jobs.steps.test_answering import LABELS, QUOTE, SCORED, logbook, probabilities
from tests.jobs.support import numbered, output, shard_files, write_input

QUOTES = {"type": "array", "items": QUOTE | {"maxLength": 12}, "minItems": 1}
QUOTING = {"max_tokens": 24, "structured_outputs": {"json": QUOTES, "finish_within_max_tokens": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(private_ray, model):
    with LLM(
        model, dtype="float32", replicas=2, cpus_per_replica=1, kv_cache_memory_bytes=2**24, max_num_seqs=8
    ) as llm:
        yield llm


@pytest.fixture
def run(llm, model, tmp_path):
    def run(**arguments):
        places = {"model": model, "input": tmp_path / "in.parquet", "output": tmp_path / "out", "prompt": "{text}"}
        BatchJob(**places | arguments).run(llm=llm, use_tqdm=False)
        return output(tmp_path).to_pylist()

    return run


def assert_spans_are_right(rows):
    for row in rows:
        assert row["valid"], row["error"]
        text = " " * row.get("chunk_start", 0) + row["text"]  # A chunk's row holds only its chunk.
        assert [text[span["start"] : span["end"]] for span in row["spans"]] == list(row["parsed"])


def test_chunks_spread_over_the_replicas_and_a_resumed_job_gives_the_same_rows(llm, run, tmp_path):
    write_input(tmp_path, {"text": [logbook(9000), "Short."]})
    job = {"sampling_params": QUOTING, "chunk_tokens": 120, "chunk_overlap": 20, "shard_rows": 1}
    before = {replica.pid: replica.requests for replica in llm.stats().replicas}
    rows = run(**job)
    assert_spans_are_right(rows)
    chunks = rows[0]["chunks"]
    assert (chunks[0]["start"], chunks[-1]["end"]) == (0, len(rows[0]["text"]))
    assert all(after["start"] <= earlier["end"] for earlier, after in pairwise(chunks))
    assert sum(replica.requests - before.get(replica.pid, 0) > 1 for replica in llm.stats().replicas) == 2
    shard_files(tmp_path)[0].unlink()
    llm.reset_prefix_cache()
    assert run(**job) == rows


def test_calibration_matches_its_formula_and_later_rows_use_the_stored_means(run, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_input(folder, numbered(12))
    logs = np.log(probabilities(run(input=folder, sampling_params=SCORED)))
    job = {"input": folder, "sampling_params": SCORED, "calibrate": True, "shard_rows": 6}

    def calibrated(logs, means):
        weights = np.exp(logs - means)
        return weights / weights.sum(axis=1, keepdims=True)

    np.testing.assert_allclose(probabilities(run(**job, overwrite=True)), calibrated(logs, logs.mean(0)), atol=1e-4)
    manifest = json.loads((file := tmp_path / "out/_manifest.json").read_text())
    np.testing.assert_allclose(list(manifest["task_state"]["label_means"].values()), logs.mean(0), atol=1e-4)
    manifest["task_state"]["label_means"] = dict(zip(LABELS, means := [-1, -2, -9], strict=True))  # Made up.
    file.write_text(json.dumps(manifest))
    shard_files(tmp_path)[1].unlink()
    pq.write_table(pq.read_table(folder / "in.parquet")[:2], folder / "more.parquet")
    later = probabilities(run(**job, append=True)[6:])
    np.testing.assert_allclose(later, calibrated(logs[[*range(6, 12), 0, 1]], means), atol=1e-4)


def test_a_dataset_gets_spans_for_each_chunk(llm):
    dataset = ray.data.from_items([{"text": logbook(400, seed)} for seed in range(2)], override_num_blocks=1)
    rows = llm.map_dataset(dataset, prompt="{text}", sampling_params=QUOTING, chunk_tokens=150, merge_chunks=False)
    assert_spans_are_right(rows := rows.take_all())
    assert len(rows) > 4
    assert all(row["chunk_start"] <= span["start"] < row["chunk_end"] for row in rows for span in row["spans"])


def test_a_dataset_is_calibrated_as_a_whole(llm):
    dataset = ray.data.from_items([{"text": text} for text in numbered(9)["text"]], override_num_blocks=3)
    rows = llm.map_dataset(dataset, prompt="{text}", sampling_params=SCORED, calibrate=True).take_all()
    means = np.log(probabilities(rows)).mean(axis=0)
    np.testing.assert_allclose(means, means[0], atol=1e-4)  # No label is favoured any more.
    assert not dataset.context.execution_options.preserve_order
