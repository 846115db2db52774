"""Jobs and tables with several steps, on engines that answer in this process."""

import inspect
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform import LLM, BatchJob, InputError, RunError, SamplingParams, Task
from rayform.actors.engine.models.identity import ModelIdentity
from rayform.jobs.cli.check import report
from rayform.jobs.runner import runner
from rayform.jobs.runner.settings import JobArguments, Settings
from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.steps.task import StepArguments, TaskConfig
from rayform.jobs.steps.task_list import read_tasks
from rayform.params.config import EngineConfig
from rayform.params.keywords import EngineArguments
from rayform.params.outputs import CompletionOutput, RequestOutput, Stats
from tests.jobs.runner.support import in_this_process
from tests.jobs.runner.test_sequences import Killed, Storage
from tests.jobs.steps.support import answer_table
from tests.jobs.support import MODEL, output, plan, shard_files, write_input
from tests.support.stub import prompt_text

TOPICS = ["billing", "delivery"]
SCORED = {"temperature": 1, "structured_outputs": {"choice": TOPICS, "score_choices": True}}
REFUND = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
STEPS = {
    "topic": {"prompt": "{text}\nWhat is it about?", "sampling_params": SCORED},
    "second_opinion": Task(replaces="topic", where="topic IS NULL OR topic_info.confidence < 0.8", model="large"),
    "refund": {
        "where": "topic = 'billing'",
        "prompt": "{text}\nThis is about {topic}.",
        "sampling_params": {"temperature": 1, "structured_outputs": {"json": REFUND}},
    },
}


class Model:
    """Its answer follows from its name, the prompt and the salt. It fails on the share `failing` of those."""

    def __init__(self, name, failing=0.0):
        self.name, self.failing, self.prompts = name, failing, []

    def run(self, requests, expected=None):
        for position, request in enumerate(requests):
            output = request if isinstance(request, RequestOutput) else self._output(request)
            output.request_id = str(position)
            yield output

    def _output(self, request):
        self.prompts.append(prompt := prompt_text(request))
        draw, constraint = random.Random(f"{self.name} {prompt} {request.salt}"), request.params.structured_outputs
        if draw.random() < self.failing:
            return RequestOutput.failed(0, "no answer")
        sample = CompletionOutput(0, f"said {draw.randrange(1000)}", [1], finish_reason="stop", valid=True)
        if constraint and constraint.choice:
            sample.probabilities = dict(zip(TOPICS, [share := draw.random(), 1 - share], strict=True))
            sample.text = sample.parsed = max(TOPICS, key=sample.probabilities.get)
        elif constraint:
            sample.text = json.dumps({"amount": draw.randrange(100)})
        return RequestOutput("", None, [1, 2], [sample], finished=True)

    def model_identity(self, expected):
        return ModelIdentity(commit=self.name)

    def stats(self):
        return Stats()


def tickets(count):
    return pa.table({"id": range(count), "text": [f"Ticket {number}" for number in range(count)]})


@pytest.fixture
def run(tmp_path):
    def run(steps=STEPS, failing=0.0, **arguments):
        small, large = run.models = Model("small", failing), Model("large", failing)
        clients = {name: large if step.get("model") else small for name, step in steps.items()}
        job = plan(tmp_path, **{"prompt": None, "steps": steps, "shard_rows": 16} | arguments)
        run.summary = runner.run(job, use_tqdm=False, client=clients, pool=in_this_process)
        return pq.read_table(job.folder.name).to_pylist()

    write_input(tmp_path, tickets(40))
    return run


@pytest.mark.parametrize("failing", [0, 0.3])
def test_each_step_answers_as_a_job_of_its_own_would(run, failing):
    rows = run(failing=failing)
    assert list(rows[0]) == [
        "id",
        "text",
        "row_index",
        "topic",
        "topic_info",
        "refund",
        "refund_info",
        "valid",
        "error",
    ]
    small, large = (answer_table(Model(name, failing), tickets(40), **STEPS["topic"]) for name in ("small", "large"))
    topics = tickets(40).append_column("topic", pa.array([row["topic"] for row in rows]))
    refunds = answer_table(Model("small", failing), topics, **STEPS["refund"] | {"where": None})
    for row, first, second, refund in zip(rows, *(each.to_pylist() for each in (small, large, refunds)), strict=True):
        is_replaced = second["valid"] and (not first["valid"] or first["confidence"] < 0.8)
        standing, name = (second, "second_opinion") if is_replaced else (first, "topic")
        assert (row["topic"], row["topic_info"].pop("answered_by")) == (standing["parsed"], name)
        assert row["topic_info"] == {key: standing[key] for key in row["topic_info"]}
        if row["topic"] == "billing":
            assert (row["refund"], row["refund_info"]["valid"]) == (refund["parsed"], refund["valid"])
        else:
            assert row["refund"] is row["refund_info"] is None
        errors = [f"{step}: no answer" for step in ("topic", "refund") if (row[f"{step}_info"] or {}).get("error")]
        assert (row["valid"], row["error"]) == (not errors, errors[0] if errors else None)
    assert run.summary.answered_by.keys() == set(STEPS)
    assert (run.summary.rows, run.summary.valid) == (40, sum(row["valid"] for row in rows))
    assert run.summary.failed == 40 - run.summary.valid


def test_a_job_that_is_killed_at_any_write_resumes_to_the_same_rows_and_repeats_little(run, tmp_path, monkeypatch):
    expected, whole = run(output=tmp_path / "whole"), sum(len(model.prompts) for model in run.models)
    storage, prompts, kills = Storage(monkeypatch, None), 0, 0
    while not (tmp_path / "out/_SUCCESS").exists():
        storage.changes_left, kills = 12 + kills, kills + 1
        try:
            run()
        except Killed:
            assert all(pq.read_schema(part).names == list(expected[0]) for part in shard_files(tmp_path))
        prompts += sum(len(model.prompts) for model in run.models)
    storage.changes_left = None
    assert run() == expected
    assert kills > 3 and prompts <= whole + 16 * (kills - 1)
    assert not list((tmp_path / "out").glob(".part*"))


def test_a_retry_runs_what_is_invalid_and_what_depends_on_it(run):
    steps = STEPS | {"tone": {"prompt": "Tone of {text}"}, "note": {"prompt": "Note {id}", "where": "topic IS NULL"}}
    before, after = run(steps, failing=0.4), run(steps, retry=True)
    assert any(row["note"] for row in before) and any(row["topic"] is None for row in before)
    assert all(row["valid"] and row["note_info"] is None for row in after)
    for old, new in zip(before, after, strict=True):
        assert (new["refund"] is not None) == (new["topic"] == "billing")
        for step in ("topic", "tone", "refund"):
            if old[step] is not None:
                assert (new[step], new[f"{step}_info"]) == (old[step], old[f"{step}_info"])
    assert sum(prompt.startswith("Tone") for prompt in run.models[0].prompts) == sum(not row["tone"] for row in before)
    assert run.summary.mended == sum(not row["valid"] for row in before)


def test_a_retry_that_fails_again_leaves_the_dependent_answers(run, tmp_path):
    steps = {"a": {"prompt": "{text} {gap}"}, "b": {"prompt": "{text}", "where": "a IS NULL"}}
    write_input(tmp_path, {"text": ["x", "y"], "gap": [None, "z"]})
    assert run(steps) == run(steps, retry=True)
    assert run.models[0].prompts == []


def test_a_retry_asks_a_replacing_step_again_once_its_judge_has_answered(run):
    steps = {
        "topic": STEPS["topic"],
        "judge": {"prompt": "Is {topic} right for {text}?", "sampling_params": SCORED},
        "again": {"replaces": "topic", "where": "judge IS DISTINCT FROM 'billing'", "model": "large"},
    }
    assert any(row["topic"] and not row["judge"] for row in run(steps, failing=0.3))
    for row in run(steps, retry=True):
        assert row["topic_info"]["answered_by"] == "topic" or row["judge"] == "delivery"


def test_an_append_keeps_the_columns_and_a_changed_step_is_named(run, tmp_path):
    (tmp_path / "in").mkdir()
    pq.write_table(tickets(5), tmp_path / "in/a.parquet")
    first = run(input=tmp_path / "in", output_prefix="m_")
    pq.write_table(tickets(7), tmp_path / "in/b.parquet")
    rows = run(input=tmp_path / "in", output_prefix="m_", append=True)
    assert (rows[:5], [row["m_row_index"] for row in rows]) == (first, list(range(12)))
    with pytest.raises(InputError, match="in step 'refund', where was"):
        run(STEPS | {"refund": STEPS["refund"] | {"where": "id > 1"}}, input=tmp_path / "in", output_prefix="m_")


def test_a_rows_questions_are_sent_together_and_models_run_in_few_stages(run, tmp_path):
    steps = {name: {"prompt": f"{{text}} {name}?"} for name in "abc"}
    run({"a": steps["a"], "other": {"prompt": "{id}", "model": "large"}, "b": steps["b"] | {"where": "id % 2 = 0"}})
    assert run.models[0].prompts[:4] == ["Ticket 0 a?", "Ticket 0 b?", "Ticket 1 a?", "Ticket 2 a?"]
    stages = plan(tmp_path, prompt=None, steps=STEPS, output=tmp_path / "new").pipeline.stages
    assert [stage.names for stage in stages] == [["topic"], ["second_opinion"], ["refund"]]
    assert output(tmp_path)["other"].null_count == 0


def test_a_step_is_calibrated_on_the_rows_that_reach_it(run):
    later = {"prompt": "{text} {topic}", "where": "topic = 'billing'", "sampling_params": SCORED | {"temperature": 0}}
    rows = run({"topic": STEPS["topic"] | {"model": "large"}, "kind": later | {"calibrate": True}})
    odds = [dict(row["kind_info"]["probabilities"]) for row in rows if row["kind"]]
    product = 1.0
    for scores in odds:
        product *= scores["billing"] / scores["delivery"]
    assert len(odds) > 8 and product == pytest.approx(1)


def test_where_counts_null_as_false_and_an_error_fails_only_its_row():
    table = pa.table({"Amount": ["5", "50", None, "n/a"], "tags": [["a"], ["a"], [], []]})
    steps = {"big": {"prompt": "hi", "where": "amount::INT > 10 AND len(list_filter(tags, lambda t: t = 'a')) = 1"}}
    rows = answer_table(Model(""), table, steps=steps).to_pylist()
    assert [(row["big"] is not None, row["valid"]) for row in rows[:3]] == [(False, True), (True, True), (False, True)]
    steps["big"]["where"] = "Amount.trim()::INT > 10"
    assert answer_table(Model(""), table, steps=steps)["error"][3].as_py().startswith("big: where failed: Conversion")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("id > avg(id)", "other rows"),
        ("row_number() OVER () < 5", "other rows"),
        ("id IN (SELECT 1 FROM 'in.parquet')", "other rows"),
        ("unnest([true, false])", "other rows"),
        ("weighted_avg(id, id) > 1", "other rows"),
        ("random() < 0.5", "chance"),
        ("uuid()::TEXT < 'a'", "chance"),
        ("now() > '2031-01-01'", "the clock"),
        ("current_date > '2031-01-01'", "the clock"),
        ("ago(INTERVAL 1 DAY) > '2031-01-01'", "the clock"),
        ("age(TIMESTAMP '2031-01-01') > INTERVAL 1 DAY", "the clock"),
        ("true; SELECT 1", "not one SQL expression"),
        ("idd > 1", "did you mean 'id'"),
        ("later IS NULL", "no column or earlier step"),
        ("id + 1", "true or false"),
        ("text.x > 1", "not valid"),
    ],
)
def test_where_depends_only_on_the_row(where, message):
    with pytest.raises(InputError, match=f"step 'a': .*{message}"):
        answer_table(Model(""), tickets(1), steps={"a": {"where": where}, "later": {}}, prompt="{text}")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"Text": {}}, "the input has a column of that name"),
        ({"valid": {}}, "another column of the output"),
        ({"a": {}, "A_info": {}}, "another column of the output"),
        ({"a b": {}}, "letters, digits and underscores"),
        ({"a": {"replaces": "b"}, "b": {}}, "no earlier step is named 'b'"),
        ({"a": {}, "b": {"replaces": "a", "sampling_params": STEPS["refund"]["sampling_params"]}}, "which it replaces"),
        ({"a": {"sampling_params": {"n": 2}}}, "one row for each input row"),
        ({"a": {"chunk_tokens": 9, "merge_chunks": False}}, "one row for each input row"),
        ({"a": {"promt": "x"}}, "did you mean 'prompt'"),
        ({"a": {"prompt": "{b}"}, "b": {}}, "names the column 'b'"),
        ({"a": {"model": "other"}}, "are for a BatchJob"),
        ({}, "steps must be"),
    ],
)
def test_a_bad_step_is_refused_by_name(steps, message):
    with pytest.raises(InputError, match=message):
        answer_table(Model(""), tickets(1), steps=steps, prompt="{text}")


def test_arguments_beside_steps_are_defaults_and_survive_submission():
    steps = {
        "a": {"sampling_params": {"structured_outputs": {"choice": TOPICS}}, "show_schema": True, "where": "id > 1"},
        "b": {"replaces": "a", "show_schema": False, "model": "large", "engine": {"dtype": "float32"}, "system": None},
        "c": {"sampling_params": SamplingParams(), "messages_column": "chat"},
    }
    job = {"model": MODEL, "engine": {"revision": "v1", "replicas": 2}, "prompt": "{text}", "system": "Be brief."}
    job |= {"input": "in", "output": "out", "steps": steps, "sampling_params": {"max_tokens": 7}, "output_prefix": "x"}
    settings = Settings.from_arguments(job)
    a, b, c = settings.steps.tasks.values()
    assert (a.system, a.sampling_params.max_tokens, a.engine.revision, a.unset) == (
        "Be brief.",
        7,
        "v1",
        {"temperature", "seed"},
    )
    assert (b.constraint.choice, b.show_schema, b.system, b.where) == (TOPICS, False, None, None)
    assert b.engine == EngineConfig(model="large", replicas=2, dtype="float32")
    assert (c.prompt, c.sampling_params.max_tokens, c.unset) == (None, 16, {"seed"})
    again = Settings.from_arguments(json.loads(json.dumps(settings.as_arguments()))).steps.tasks
    for name, task in settings.steps.tasks.items():
        assert (again[name].as_data(), again[name].engine, again[name].unset) == (
            task.as_data(),
            task.engine,
            task.unset - {"seed"},
        )
    with pytest.raises(InputError, match="where needs steps"):
        read_tasks({"model": MODEL, "prompt": "a", "where": "true"})


def test_a_job_in_which_every_row_fails_names_the_step(run):
    with pytest.raises(RunError, match="every row failed, most often with: topic: no answer"):
        run(failing=1)


def test_check_shows_each_step_and_says_when_reordering_would_share_a_passage(tmp_path, caplog):
    write_input(tmp_path, {"text": [f"{number} is a passage of some length. " * 9 for number in range(5)]})
    steps = STEPS | {"second_opinion": {"replaces": "topic"}}
    lines = list(report(plan(tmp_path, prompt=None, steps=steps)))
    assert {"topic: string", "refund: struct\n  amount: int64", "  | This is about <topic>.<|im_end|>"} < set(lines)
    assert "computes it anew" not in caplog.text
    list(report(plan(tmp_path, prompt=None, steps=steps | {"tone": {"prompt": "Is it rude? {text}"}})))
    assert "start both prompts with {text}" in caplog.text


def test_every_option_is_in_the_signatures_and_their_help():
    assert EngineArguments.__annotations__.keys() == set(EngineConfig.__struct_fields__) - {"model"}
    assert StepArguments.__annotations__.keys() == {*TaskConfig.__struct_fields__, "model"} - {"unset"}
    of_a_job = {*Settings.__struct_fields__, *ReadOptions.__struct_fields__} - {"steps", "reading", "input", "output"}
    assert of_a_job < JobArguments.__annotations__.keys()
    for function, name in [(LLM, "dtype"), (BatchJob, "append"), (LLM.map_table, "calibrate"), (Task, "replaces")]:
        assert name in inspect.signature(function).parameters
        assert f"    {name}: " in (function.__init__ if isinstance(function, type) else function).__doc__
