"""Students in jobs, steps and tables, on a model that answers in this process."""

import json
import random
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from threadpoolctl import threadpool_limits

import rayform
from rayform.actors.engine.models.identity import ModelIdentity
from rayform.jobs.runner import students
from rayform.params.errors import InputError
from rayform.params.outputs import CompletionOutput, RequestOutput
from tests.jobs.runner.support import Engines, run_here  # noqa: F401
from tests.jobs.steps.support import answer_table
from tests.jobs.support import output, shard_files
from tests.support.stub import prompt_text

WORDS = {"billing": ["invoice", "charge", "refund"], "delivery": ["parcel", "courier", "late"]}
CHOICE = {"structured_outputs": {"choice": list(WORDS)}}


def tickets(count, seed=0):
    draw = random.Random(seed)
    return [f"{' '.join(draw.choices(draw.choice([*WORDS.values()]), k=2))} {seed}-{row}" for row in range(count)]


def label_of(text):
    """The topic of the text's words, except in one row of eight, where nothing that a student can learn decides."""
    is_billing = any(word in text for word in WORDS["billing"])
    return list(WORDS)[is_billing == (zlib.crc32(text.encode()) % 8 == 0)]


class Labeller(Engines):
    def sample(self, request, index):
        text, choice = prompt_text(request), request.params.structured_outputs.choice
        value = label_of(text) if isinstance(choice[0], str) else label_of(text) == "billing"
        written = value if isinstance(value, str) else json.dumps(value)
        return CompletionOutput(index, written, [7], finish_reason="stop", valid=True, parsed=value)


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture
def job(run_here, tmp_path):  # noqa: F811
    def run(**arguments):
        run.engines = Labeller()
        defaults = {"min_agreement": 0.9, "shard_rows": 300, "answer_prefix": ""}
        return run_here(params=CHOICE, engines=run.engines, **defaults | arguments)

    pq.write_table(pa.table({"text": [None, *tickets(899)]}), tmp_path / "in" / "a.parquet")
    return run


def agreement(rows, column="parsed"):
    return np.mean([row[column] == label_of(row["text"]) for row in rows if row["text"]])


def test_a_job_asks_the_model_once_for_each_row_that_the_student_leaves(job, tmp_path):
    summary, rows = job(), output(tmp_path).to_pylist()
    by_model = [row for row in rows if row["answered_by"] == "model"]
    assert sorted(map(prompt_text, job.engines.requests)) == sorted(row["text"] for row in by_model[1:])
    assert (by_model[0]["error"], agreement(by_model)) == ("column 'text' is null", 1)
    assert 0.9 <= agreement(rows) < 1
    assert summary.student_rows == 900 - len(by_model) > 200
    assert all(row["generated_text"] == row["parsed"] and row["valid"] for row in rows[1:])
    report = rayform.report(tmp_path / "out")
    for text in (str(summary), repr(report), report.html):
        assert f"saved {summary.student_rows} model calls" in text
        assert "agreement with the model, not accuracy" in text
    assert "Answer tokens: 1 to 1" in repr(report)
    assert report["guarantees"][0]["test_rows"] == summary.guarantees[0].test_rows == 150
    table = answer_table(
        Labeller(),
        output(tmp_path).select(["text"]),
        prompt="{text}",
        sampling_params=CHOICE,
        min_agreement=0.9,
        answer_prefix="",
    )
    assert table.to_pylist() == rows


def test_a_resume_gives_the_same_rows_and_an_append_is_tested_afresh(job, tmp_path):
    first, rows, asked = job(), output(tmp_path), len(job.engines.requests)
    [tested] = first.guarantees
    shard_files(tmp_path)[1].unlink()
    assert job().guarantees == [tested]
    assert output(tmp_path) == rows
    assert len(job.engines.requests) <= asked - tested.training_rows - tested.test_rows

    pq.write_table(pa.table({"text": tickets(600, seed=1)}), tmp_path / "in" / "b.parquet")
    summary = job(append=True)
    [again] = summary.guarantees
    assert (again.first_row, again.last_row, again.training_rows, again.test_rows) == (900, 1499, 0, 122)
    assert summary.student_rows > first.student_rows
    assert agreement(output(tmp_path).to_pylist()[900:]) >= 0.9

    shard_files(tmp_path)[-1].unlink()
    for file in (tmp_path / "out").glob("_student-*"):
        file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="is missing or damaged"):
        job(append=True)
    job(overwrite=True, min_agreement=None, limit=2)
    assert not list((tmp_path / "out").glob("_student-*"))


def test_a_small_table_goes_to_the_model_and_the_summary_says_why(job, tmp_path):
    summary = job(limit=200)
    assert (summary.student_rows, len(job.engines.requests)) == (0, 199)
    assert "too few rows (199)" in str(summary)


def test_a_later_step_is_tested_on_the_rows_that_reach_it(job, tmp_path):
    pq.write_table(pa.table({"text": tickets(500, seed=1)}), tmp_path / "in" / "b.parquet")
    second = {"where": "topic = 'billing'", "prompt": "{text}?", "min_agreement": 0.8}
    second["sampling_params"] = {"structured_outputs": {"choice": [True, False]}}
    summary = job(steps={"topic": {}, "again": second}, min_agreement=None, output_prefix="x_")
    rows = [row for row in output(tmp_path).to_pylist() if row["x_again_info"]]
    assert len(rows) == output(tmp_path)["x_topic"].to_pylist().count("billing")
    assert summary.guarantees[0].test_rows == round(5 * len(rows) ** 0.5)
    assert sum(row["x_again_info"]["answered_by"] == "student" for row in rows) == summary.student_rows > 100
    assert np.mean([row["x_again"] == (label_of(row["text"] + "?") == "billing") for row in rows]) >= 0.8


class Embedder:
    commit = "a" * 40

    def run(self, requests, expected):
        for position, request in reversed(list(enumerate(requests))):
            text = request.prompt.text
            vector = np.array([text.count(word) for words in WORDS.values() for word in words], np.float32)
            if text.endswith("7"):
                yield RequestOutput.failed(position, "the replica died")
            else:
                yield RequestOutput(str(position), None, [], [], finished=True, pooled=vector.tobytes())

    def model_identity(self):
        return ModelIdentity(commit=self.commit)


def test_a_student_reads_the_embeddings_of_the_model_that_it_was_trained_on(job, tmp_path, monkeypatch):
    embedder = Embedder()
    monkeypatch.setattr(students, "start_embedder", lambda engine, stack: embedder)
    summary, rows = job(student_model="some/embedder", min_agreement=0.8), output(tmp_path).to_pylist()
    assert summary.student_rows > 200
    assert agreement(rows) >= 0.8
    assert {row["answered_by"] for row in rows[1:] if row["text"].endswith("7")} == {"model"}
    shard_files(tmp_path)[0].unlink()
    embedder.commit = "b" * 40
    with pytest.raises(InputError, match="some/embedder has changed"):
        job(student_model="some/embedder", min_agreement=0.8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_agreement": 95}, "at most 1"),
        ({"min_agreement": 1}, "below 1"),
        ({"min_agreement": None, "min_recall": {"billing": 0.9}}, "min_recall needs min_agreement"),
        ({"min_recall": {"biling": 0.9}}, "billing"),
        ({"sampling_params": {}}, "needs a choice"),
        ({"sampling_params": CHOICE | {"n": 2}}, "one answer for each row"),
        ({"prompt": "Hello"}, "names a {column}"),
        ({"params_column": "text"}, "reads only the prompt's cells"),
    ],
)
def test_a_task_that_no_student_can_serve_is_refused(arguments, message):
    task = {"prompt": "{text}", "sampling_params": CHOICE, "min_agreement": 0.9} | arguments
    with pytest.raises(InputError, match=message):
        answer_table(Labeller(), pa.table({"text": ["a"]}), **task)


def test_more_rows_than_are_held_at_once_and_a_sample_of_them(job, tmp_path, monkeypatch):
    monkeypatch.setattr("rayform.jobs.steps.student.POOL_ROWS", 500)
    pq.write_table(pa.table({"text": tickets(900, seed=1)}), tmp_path / "in" / "b.parquet")
    summary, rows = job(sample_rows=1500, min_recall={"billing": 0.8}), output(tmp_path).to_pylist()
    assert len(job.engines.requests) == summary.valid - summary.student_rows < 1200
    assert agreement(rows) >= 0.9
    assert agreement([row for row in rows if row["text"] and label_of(row["text"]) == "billing"]) >= 0.8


def test_a_step_that_no_row_reaches_needs_no_student(job):
    summary = job(steps={"topic": {"where": "text = 'none'"}})
    assert (summary.valid, job.engines.requests) == (900, [])
    assert "too few rows (0)" in str(summary)


def test_a_retry_asks_the_model_about_its_failures_and_keeps_the_students_rows(job, tmp_path, monkeypatch):
    cut_off, sample = CompletionOutput(0, "", [7], finish_reason="length", error="cut off"), Labeller.sample
    with monkeypatch.context() as patch:
        patch.setattr(Labeller, "sample", lambda *a: cut_off if "refund refund" in prompt_text(a[1]) else sample(*a))
        first = job()
    before = output(tmp_path).to_pylist()
    assert all(not row["valid"] for row in before[1:] if row["text"].startswith("refund refund"))
    assert job(retry=True).student_rows == first.student_rows > 0
    assert len(job.engines.requests) == first.cut_off > 0
    assert all(old == new for old, new in zip(before, output(tmp_path).to_pylist(), strict=True) if old["valid"])
