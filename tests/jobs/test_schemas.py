"""A Pydantic class and a schema's warnings, through `LLM`, a job and a dataset, on one tiny model."""

import json
import subprocess
import sys
from typing import Literal

import pydantic
import pytest
import ray.data

from rayform import LLM, SamplingParams, StructuredOutputsParams
from rayform.jobs.cli import submitted
from rayform.jobs.runner.settings import SUBMITTED_FILE, Settings
from tests.actors.engine.support import save_tiny
from tests.jobs.cli.test_cli import JOB
from tests.jobs.support import MODEL, output, run, write_input
from tests.params.test_class_schema import on_a_worker, refusing
from tests.support.clusters import wait_for

MISSPELT = {"type": "integer", "minimun": 5}
WARNING = "the keyword 'minimun' at # constrains nothing: it is unknown; did you mean 'minimum'?"
SUBMITTER = f"""
import shutil, pydantic
from unittest import mock
from rayform import BatchJob

class Count(pydantic.BaseModel):
    n: int

    @pydantic.model_validator(mode="after")
    def even(self):
        assert self.n % 2 == 0, "odd"
        return self

def upload(runtime_env, **_):
    shutil.copytree(runtime_env["py_modules"][0], "uploaded")

params = dict(structured_outputs=dict(json=Count))
job = BatchJob(model="{MODEL}", input="in.parquet", output="out", prompt="{{text}}", sampling_params=params)
with mock.patch("rayform.jobs.runner.submit._connect", return_value=mock.Mock(submit_job=upload)):
    job.submit("http://127.0.0.1:8265")
"""


def digit(check):
    class Digit(pydantic.BaseModel):
        n: Literal[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

        @pydantic.field_validator("n")
        @classmethod
        def checked(cls, n):
            check(n)
            return n

    return Digit


def greedy(schema):
    return SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(json=schema))


def test_check_warns_of_a_misspelt_keyword_once(rayform, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(MISSPELT))
    status, _, errors = rayform(f"check {JOB} --json-schema schema.json --output-prefix a_")
    assert (status, errors) == (0, f"warning: {WARNING}\n")


def test_a_submitted_job_carries_a_class_from_main(tmp_path, monkeypatch):
    write_input(tmp_path, {"text": ["a"]})
    subprocess.run([sys.executable, "-c", SUBMITTER], cwd=tmp_path, check=True)
    received = []
    monkeypatch.setattr(submitted, "PACKAGE", tmp_path / "uploaded")
    monkeypatch.setattr(
        submitted.run, "callback", lambda arguments: received.append(Settings.from_arguments(arguments))
    )
    submitted.submitted.callback(json.loads((tmp_path / "uploaded" / SUBMITTED_FILE).read_text()))
    constraint = on_a_worker(received[0].steps.first.sampling_params)
    assert constraint.validates('{"n": 2}') and constraint.error('{"n": 1}').endswith("odd")


@pytest.mark.usefixtures("private_ray")
def test_in_a_job_the_class_checks_rows_that_keep_the_constraint(tmp_path, caplog):
    own = [None, {"top_k": 3}, {"structured_outputs": {"finish_within_max_tokens": True}}]
    own += [{"structured_outputs": {"json": schema}} for schema in (refusing({1}).model_json_schema(), MISSPELT)]
    write_input(tmp_path, {"text": ['{"n": 2}', *['{"n": 1}'] * 5], "own": list(map(json.dumps, [None, *own]))})
    run(tmp_path, params_column="own", sampling_params={"structured_outputs": {"json": refusing({1})}})
    refusal = "Count rejects the answer at #/n: Value error, 1 is banned"
    assert output(tmp_path)["error"].to_pylist() == [None, refusal, refusal, refusal, None, None]
    assert caplog.messages.count(WARNING) == 1


@pytest.fixture(scope="module")
def llm(private_ray, tmp_path_factory):
    model = save_tiny(tmp_path_factory.mktemp("model"))
    with LLM(model, dtype="float16", cpus_per_replica=1, kv_cache_memory_bytes=2**24) as llm:
        yield llm


def test_an_answer_that_the_class_rejects_is_sampled_again(llm):
    [first] = llm.generate("yes", greedy(digit(lambda n: None)))
    liked = first.outputs[0].parsed["n"]

    def stop(n):
        raise KeyboardInterrupt

    classes = [digit(lambda n: 1 / (n - liked)), digit(stop), digit(lambda n: None)]
    mended, hopeless, plain = (each.outputs[0] for each in llm.generate(["yes"] * 3, list(map(greedy, classes))))
    assert mended.valid and mended.parsed["n"] != liked
    assert (hopeless.valid, hopeless.error) == (False, "Digit rejects the answer: KeyboardInterrupt")
    assert plain.parsed == {"n": liked}


def test_the_class_checks_the_rows_of_a_dataset(llm):
    rows = llm.map_dataset(ray.data.range(2), prompt="{id}", sampling_params=greedy(digit(lambda n: 1 / 0)))
    error = "Digit rejects the answer: ZeroDivisionError: division by zero"
    assert [(row["valid"], row["error"]) for row in rows.take_all()] == [(False, error)] * 2


def test_llm_warns_of_a_misspelt_keyword_once(llm, caplog):
    llm.generate(["yes", "no"], greedy(MISSPELT))
    wait_for(lambda: WARNING in caplog.messages)
    assert caplog.messages.count(WARNING) == 1
