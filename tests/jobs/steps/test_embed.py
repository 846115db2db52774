"""`embed` in tables and jobs, on a real engine in this process."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform import InputError, PoolingParams, report
from rayform.jobs.steps.task_list import read_tasks
from rayform.params.config import EngineConfig
from rayform.params.requests import Request
from tests.actors.engine.pooling.support import run, save_pooler, start, states_of, text_of
from tests.jobs.runner.support import Engines, run_here  # noqa: F401
from tests.jobs.steps.support import answer_table
from tests.jobs.support import MODEL

LONG = text_of(400)
ROWS = {"title": ["a", "b", None, "d"], "text": ["e f", LONG, "g", "h"]}
TEMPLATE = "{title} {text}"


class Encoder(Engines):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.model, self._engine = str(folder), save_pooler(folder), start(folder)

    def run(self, requests, expected=None):
        for position, request in enumerate(requests):
            self.requests.append(request)
            [output] = run(self._engine, [request]) if isinstance(request, Request) else [request]
            output.request_id = str(position)
            yield output

    def assert_embeds(self, vector, text):
        np.testing.assert_allclose(vector, states_of(self.model, text).mean(0), atol=1e-4)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return Encoder(tmp_path_factory.mktemp("encoder"))


@pytest.mark.parametrize("frame", [pa.table, pd.DataFrame, pl.DataFrame])
def test_a_table_gets_a_vector_for_each_row_that_can_have_one(encoder, frame):
    answered = answer_table(encoder, frame(ROWS), EngineConfig(model=encoder.folder), embed=TEMPLATE)
    table = pa.table(answered)
    assert table["valid"].to_pylist() == [True, False, False, True]
    first, long, null, _ = table.to_pylist()
    encoder.assert_embeds(first["embedding"], "a e f")
    assert (long["embedding"], null["embedding"]) == (None, None)
    assert "403 tokens" in long["error"]
    assert "null" in null["error"]
    assert "2 valid" in str(report(answered))


def test_a_job_resumes_and_a_retry_may_truncate(encoder, run_here, rayform, tmp_path):  # noqa: F811
    pq.write_table(pa.table(ROWS), tmp_path / "in/rows.parquet")
    job = {"model": encoder.folder, "prompt": None, "embed": TEMPLATE, "fill_null": {"title": ""}, "engines": encoder}
    assert run_here(**job).valid == 3
    (tmp_path / "out/part-000001.parquet").unlink()
    encoder.requests.clear()
    assert (run_here(**job).resumed_rows, len(encoder.requests)) == (3, 1)
    assert run_here(params={"truncate_prompt_tokens": -1}, retry=True, **job).mended == 1
    vectors = pq.read_table(tmp_path / "out")["embedding"]
    assert vectors.type == pa.list_(pa.float32(), 48)
    for vector, text in zip(vectors.to_pylist(), ["a e f", f"b {LONG}"[: 2 * 298], "g", "d h"], strict=True):
        encoder.assert_embeds(vector, text)
    assert "4 valid" in rayform("report out")[1]
    assert run_here(output=tmp_path / "new", reuse=tmp_path / "out", **job).reused_rows == 3  # Not the truncated one.
    assert pq.read_table(tmp_path / "new")["embedding"].to_pylist() == [
        vectors[0].as_py(),
        None,
        *vectors[2:].to_pylist(),
    ]


def test_a_step_runs_where_it_should(encoder):
    steps = {
        "vector": {"embed": "{text}", "where": "title IN ('a', 'b')", "pooling_params": PoolingParams(dimensions=5)}
    }
    table = answer_table(encoder, pa.table(ROWS), EngineConfig(model=encoder.folder), steps=steps)
    assert table["vector"].type == pa.list_(pa.float32(), 5)
    assert table["vector"].is_valid().to_pylist() == [True, False, False, False]
    assert table["valid"].to_pylist() == [True, False, True, True]


def test_a_step_inherits_only_what_suits_its_kind():
    defaults = {"model": MODEL, "system": "Be brief.", "sampling_params": {"structured_outputs": {"choice": ["a"]}}}
    tasks = read_tasks(defaults | {"steps": {"label": {"prompt": "{text}"}, "vector": {"embed": "{text}"}}})
    assert (tasks.tasks["vector"].system, tasks.tasks["vector"].constraint) == (None, None)
    assert pickle.loads(pickle.dumps(tasks)) == tasks
    assert read_tasks(tasks.as_arguments()).tasks["vector"].as_data() == tasks.tasks["vector"].as_data()


def test_check_tells_the_column_and_the_rows_that_are_too_long(encoder, rayform, tmp_path):
    pq.write_table(pa.table(ROWS), tmp_path / "rows.parquet")
    command = f"check --model {encoder.folder} --input rows.parquet --output out"
    status, printed, _ = rayform(command + " --embed {text}")
    assert status == 0
    assert "embedding: list of 48 float32" in printed
    assert "row 1: the text has 402 tokens, and the model takes 300" in printed
    assert "is an embedding model, so it cannot generate" in rayform(command + " --prompt {text}")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "is a generative model, so it cannot embed"),
        ({"prompt": "{text}"}, "exactly one"),
        ({"chunk_tokens": 5}, "chunk_tokens is for generated answers"),
        ({"sampling_params": {"n": 2}}, "n is for generated answers"),
        ({"pooling_params": {"dimension": 2}}, "dimensions"),
    ],
)
def test_mistakes_are_refused_before_any_request(arguments, message):
    with pytest.raises(InputError, match=message):
        answer_table(None, pa.table(ROWS), embed="{text}", **arguments)


def test_two_runs_of_an_embedding_step_are_compared(encoder, run_here, tmp_path):  # noqa: F811
    pq.write_table(pa.table(ROWS), tmp_path / "in/rows.parquet")
    job = {"model": encoder.folder, "prompt": None, "steps": {"vector": {"embed": TEMPLATE}}, "engines": encoder}
    run_here(output=tmp_path / "old", **job)
    run_here(fill_null={"title": ""}, **job)
    figures = report(tmp_path / "out", against=tmp_path / "old")
    assert (figures["compared_rows"], figures["changed"]) == (4, 1)
