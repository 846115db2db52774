"""Jobs that copy the answers of an earlier output, and those that go on from saved requests, with no Ray."""

import json
import pickle
import random
import shutil
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import tests.releases
from rayform.jobs.runner import models, runner
from rayform.jobs.runner.shards import ShardRunner
from rayform.jobs.store import earlier_answers
from rayform.params.outputs import CompletionOutput
from tests.jobs.runner.support import Engines, in_this_process
from tests.jobs.runner.test_audit import as_format_1
from tests.jobs.runner.test_changes import Counting, class_with
from tests.jobs.support import plan, png
from tests.releases.test_folder_of_0_1 import job as job_of_0_1
from tests.support.stub import Stub, prompt_text

CHOICE = {"structured_outputs": {"choice": ["yes", "no"], "score_choices": True}}


class Greedy(Engines):
    """An answer depends on the prompt and the images alone."""

    def sample(self, request, index):
        number, constraint = (
            zlib.crc32(repr(request.prompt.messages).encode() + b"".join(request.prompt.images)),
            request.params.structured_outputs,
        )
        if "!fail" in prompt_text(request):
            return CompletionOutput(index, "", [], finish_reason="error", error="it failed")
        sample = CompletionOutput(index, f"{number} {index}", [7], finish_reason="stop", valid=True)
        if constraint:
            share = (number % 97 + 1) / 100
            sample.text = sample.parsed = "yes" if share > 0.5 else "no"
            sample.probabilities = {"yes": share, "no": 1 - share}
        return sample


@pytest.fixture
def job(tmp_path, run_here):
    """Runs a job into the folder `name`. It returns the output, and has the prompts that ran as `asked`."""

    def run(name, texts=None, reuse=None, engines=None, **arguments):
        if texts is not None:
            pq.write_table(pa.table(texts if isinstance(texts, dict) else {"text": texts}), tmp_path / "in/a.parquet")
        arguments |= {"reuse": reuse and tmp_path / reuse, "engines": engines or Greedy()}
        run.summary = run_here(output=tmp_path / name, **arguments)
        run.asked = [request.prompt.messages[-1]["content"] for request in run_here.engines.requests]
        return pq.read_table(tmp_path / name)

    return run


@pytest.mark.parametrize("seed", range(2))
def test_after_any_change_to_a_delta_table_only_the_changed_rows_run(tmp_path, job, monkeypatch, seed):
    monkeypatch.setattr(earlier_answers, "NEARBY_ROWS", 3)
    monkeypatch.setattr(earlier_answers, "PIECE_BYTES", 500)
    chance, path = random.Random(seed), tmp_path / "table"
    for start in (0, 15):
        ids = range(start, start + 15)
        write_deltalake(path, pa.table({"id": ids, "text": [f"row {each}" for each in ids]}), mode="append")

    def rewrite(change):
        rows = [row for file in DeltaTable(path).file_uris() for row in pq.read_table(file).to_pylist()]
        write_deltalake(path, change(pa.Table.from_pylist(rows)), mode="overwrite", schema_mode="overwrite")

    changes = [
        lambda: DeltaTable(path).update({"text": "text || ' edited'"}, predicate=f"id % 5 = {chance.randrange(5)}"),
        lambda: DeltaTable(path).delete(f"id % 7 = {chance.randrange(7)}"),
        lambda: DeltaTable(path).optimize.compact(),
        lambda: rewrite(lambda rows: rows.take(chance.sample(range(len(rows)), len(rows)))),
        lambda: rewrite(lambda rows: rows.append_column("more", rows["id"])),
    ]
    task = {"input": path, "shard_rows": 16, "params": CHOICE}
    before = job("0", **task)
    for night, change in enumerate(chance.sample(changes, len(changes)), 1):
        change()
        fresh = job(f"fresh {night}", **task)
        assert job(str(night), reuse=str(night - 1), **task) == fresh
        changed = set(fresh["text"].to_pylist()) - set(before["text"].to_pylist())
        assert (sorted(job.asked), job.summary.reused_rows) == (sorted(changed), len(fresh) - len(changed))
        before = fresh


def steps(**prompts):
    tasks = {
        "topic": {"prompt": "topic {text}", "sampling_params": CHOICE},
        "again": {
            "prompt": "again {text}",
            "replaces": "topic",
            "where": "topic_info.confidence < 0.8",
            "model": "other",
        },
        "reply": {"prompt": "reply {topic} {text}", "where": "topic = 'yes'"},
        "title": {"prompt": "title {text}"},
    }
    return {
        "prompt": None,
        "steps": {name: task | {"prompt": prompts.get(name, task["prompt"])} for name, task in tasks.items()},
    }


@pytest.mark.parametrize(
    ("edited", "run_again"),
    [
        (None, set()),
        ("title", {"title"}),
        ("reply", {"reply"}),
        ("again", {"topic", "again", "reply"}),
        ("topic", {"topic", "again", "reply"}),
    ],
)
def test_an_edited_step_runs_again_with_the_rows_that_depend_on_it(job, edited, run_again):
    texts, task = [f"row {row}" for row in range(24)], steps(**{edited: f"{edited} new {{text}}"} if edited else {})
    old = job("old", texts, shard_rows=12, **steps())
    assert {"topic", "again"} == {info["answered_by"] for info in old["topic_info"].to_pylist()}
    fresh = job("fresh", texts[::-1], shard_rows=12, **task)
    assert job("new", reuse="old", shard_rows=12, **task) == fresh
    assert {prompt.split()[0] for prompt in job.asked} == run_again
    assert job.summary.reused_rows == 24 - len({prompt.split()[-1] for prompt in job.asked})
    if edited == "topic":
        topics = dict(zip(old["text"].to_pylist(), old["topic"].to_pylist(), strict=True))
        assert all(topics[prompt.split(" ", 2)[2]] == "no" for prompt in job.asked if prompt.startswith("reply"))


def test_a_trial_with_one_prompt_carries_over_into_a_job_with_steps(job):
    job("trial", [f"row {row}" for row in range(9)], sample_rows=4)
    task = {"prompt": None, "steps": {"answer": {"prompt": "{text}"}}, "output_prefix": "my_"}
    assert job("fresh", **task) == job("whole", reuse="trial", **task)
    assert (len(job.asked), job.summary.reused_rows) == (5, 4)


@pytest.mark.parametrize(
    "task", [{"params": CHOICE, "calibrate": True}, {"params": {"n": 2}}, {"chunk_tokens": 2, "merge_chunks": False}]
)
def test_a_job_that_reuses_every_row_starts_no_model(tmp_path, job, monkeypatch, task):
    old = job("old", [f"row {row} has words" for row in range(9)], **task)
    monkeypatch.setattr(models, "Deployment", lambda *_: pytest.fail("it started a model"))
    params = {"max_tokens": 4} | task.pop("params", {})
    new = plan(tmp_path, input=tmp_path / "in", reuse=tmp_path / "old", sampling_params=params, **task)
    assert runner.run(new, use_tqdm=False, engine_factory=Stub()).reused_rows == 9
    assert pq.read_table(tmp_path / "out") == old


@pytest.mark.parametrize(
    "change", [{"system": "Be brief."}, {"max_tokens": 5}, {"engine": {"dtype": "float32"}}, {"model": "other"}]
)
def test_nothing_is_reused_from_another_task_or_model_and_the_job_says_why(job, caplog, change):
    job("old", ["a", "b"])
    job("new", reuse="old", **change)
    assert job.asked == ["a", "b"]
    assert "is reused: " in caplog.text


def test_another_calibration_is_another_answer(job):
    job("old", [f"row {row}" for row in range(9)], params=CHOICE, calibrate=True)
    fresh = job("fresh", [f"row {row}" for row in range(12)], params=CHOICE, calibrate=True)
    assert job("new", reuse="old", params=CHOICE, calibrate=True) == fresh


def test_the_answers_of_a_student_are_never_copied(job):
    class ByTheFirstWord(Greedy):
        def sample(self, request, index):
            label = prompt_text(request).split()[0]
            return CompletionOutput(index, label, [7], finish_reason="stop", valid=True, parsed=label)

    task = {"params": {"structured_outputs": {"choice": ["yes", "no"]}}, "shard_rows": 1000}
    texts = [f"{['yes', 'no'][row % 2]} {row}" for row in range(1000)]
    old = job("old", texts, engines=ByTheFirstWord(), min_agreement=0.9, **task).to_pylist()
    job("new", reuse="old", engines=ByTheFirstWord(), **task)
    assert job.asked == [row["text"] for row in old if row["answered_by"] == "student"] != []
    job("again", reuse="new", engines=ByTheFirstWord(), min_agreement=0.9, **task)
    assert (job.summary.reused_rows, job.summary.student_rows) == (1000, 0)


def test_only_valid_answers_to_the_same_cells_are_copied(job):
    rows = {"a": ["x", "xy", "!fail", "x"], "b": [{"c": "yz", "d": 1}, {"c": "z", "d": 1}, {"c": "", "d": 1}, None]}
    job("old", rows, prompt="{a}|{b.c}")
    rows = {"a": pa.array(["xy", "!fail", "xyz", "x"]).dictionary_encode(), "b": [{"c": "z", "d": 2}, *[{"c": ""}] * 3]}
    job("new", rows, reuse="old", prompt="{a}|{b.c}")
    assert job.asked == ["!fail|", "xyz|", "x|"]


def test_equal_rows_that_were_sampled_keep_their_own_answers(job):
    old = job("old", ["same"] * 7, engines=Engines())
    assert job("new", reuse="old", engines=Engines()) == old


def test_an_answer_belongs_to_the_params_of_the_retry_that_gave_it(job):
    job("old", ["a", "b needs 9", "c"], engines=Engines())
    job("old", max_tokens=9, retry=True, engines=Engines())
    job("short", reuse="old", engines=Engines())
    assert job.asked == ["b needs 9"]
    job("long", reuse="old", max_tokens=9, engines=Engines())
    assert job.asked == ["a", "c"]


def test_copied_answers_must_pass_the_present_class(job):
    job("old", ["1", "7", "2"], params=class_with(9), engines=Counting())
    new = job("new", reuse="old", params=class_with(5), engines=Counting())
    assert (job.asked, new["valid"].to_pylist()) == (["7"], [True, False, True])


@pytest.mark.parametrize("is_of_files", [False, True])
def test_an_image_is_known_by_its_bytes(tmp_path, job, is_of_files):
    for name in ("red", "blue"):
        (tmp_path / f"in/{name}.png").write_bytes(png(name))
    task = {"prompt": "What?", "image_columns": ["path"]}
    job("old", None if is_of_files else {"path": ["red.png", "blue.png"]}, **task)
    (tmp_path / "in/red.png").write_bytes(png("green"))
    (tmp_path / "in/blue.png").rename(tmp_path / "in/sky.png")
    fresh = job("fresh", None if is_of_files else {"path": ["red.png", "sky.png"]}, **task)
    assert job("new", reuse="old", **task) == fresh
    assert len(job.asked) == job.summary.reused_rows == 1


def test_answers_of_format_1_get_the_columns_of_today(tmp_path, job):
    task = {"params": CHOICE | {"temperature": 0}, "answer_prefix": ""}
    fresh = job("out", ["a", "b"], **task)
    as_format_1(tmp_path, lambda table: table.drop_columns("confidence"))
    manifest = json.loads((path := tmp_path / "out/_manifest.json").read_text())
    manifest["task"].pop("answer_prefix", None)
    path.write_text(json.dumps(manifest))
    assert job("new", reuse="out", **task) == fresh
    assert not job.asked


def test_the_answers_that_release_0_1_wrote_are_reused(tmp_path):
    folder = Path(tests.releases.__file__).parent / "0.1"
    arguments = job_of_0_1(folder) | {"output": tmp_path / "out", "reuse": folder / "out"}
    engines = Failing()
    summary = runner.run(plan(tmp_path, **arguments), use_tqdm=False, client=engines, pool=in_this_process)
    old = [row for row in pq.read_table(folder / "out").to_pylist() if row["valid"]]
    new = [row for row in pq.read_table(tmp_path / "out").to_pylist() if row["valid"]]
    assert [(row["row_index"], row["parsed"]) for row in new] == [(row["row_index"], row["parsed"]) for row in old]
    assert summary.reused_rows > 0


class Failing(Engines):
    def sample(self, request, index):
        return CompletionOutput(index, "", [], finish_reason="error", error="it failed")


def test_an_earlier_output_inside_the_input_is_no_part_of_it(job):
    job("in/old [1]", ["a", "b"])
    assert len(job("in/new", ["b", "c"], reuse="in/old [1]")) == 2
    assert job.asked == ["c"]


def test_a_damaged_or_foreign_file_is_not_reused(tmp_path, job):
    job("other", ["z"])
    job("old", [f"row{row}" for row in range(9)])
    shutil.copy(tmp_path / "other/part-000000.parquet", tmp_path / "old")
    (part := tmp_path / "old/part-000001.parquet").write_bytes(part.read_bytes().replace(b"row4", b"row0", 1))
    job("new", reuse="old")
    assert job.asked == [f"row{row}" for row in range(6)]


@pytest.mark.parametrize(("reuse", "message"), [("out", "own output"), ("misspelt", "not the output of a job")])
def test_reuse_must_name_another_output(job, reuse, message):
    job("out", ["a"])
    with pytest.raises(ValueError, match=message):
        job("out", reuse=reuse)


class Stopping(Engines):
    """Calls `stop` in place of its 25th answer."""

    def __init__(self, stop):
        super().__init__()
        self.stop = stop

    def sample(self, request, index):
        return self.stop() if len(self.requests) == 25 else super().sample(request, index)


def interrupt():
    raise KeyboardInterrupt


def test_an_interrupted_shard_goes_on_from_its_finished_requests(tmp_path, job):
    whole = job("whole", [f"row{row}" for row in range(100)], shard_rows=100, engines=Engines())
    with pytest.raises(KeyboardInterrupt):
        job("out", shard_rows=100, engines=Stopping(interrupt))
    assert not pq.read_table(tmp_path / "out").num_rows
    shutil.copytree(tmp_path / "out", tmp_path / "changed")
    assert job("out", shard_rows=100, engines=Engines()) == whole
    assert len(job.asked) == 76
    assert not list((tmp_path / "out").glob(".part*"))
    job("changed", shard_rows=100, prompt="Other {text}", engines=Engines())
    assert len(job.asked) == 100


def test_a_killed_job_keeps_what_its_open_shards_last_saved(tmp_path):
    pq.write_table(pa.table({"text": [f"row{row}" for row in range(100)]}), tmp_path / "in.parquet")
    runners = []

    def pool(client, engine, assignment):
        runners.append(ShardRunner(client, pickle.loads(pickle.dumps(assignment))))  # As an actor gets it.
        yield None
        yield from map(runners[0], assignment.shards)

    def save_and_die():
        runners[0].save()
        shutil.copytree(tmp_path / "out", tmp_path / "killed", ignore=shutil.ignore_patterns(".rayform-*"))
        interrupt()

    with pytest.raises(KeyboardInterrupt):
        runner.run(plan(tmp_path), use_tqdm=False, client=Stopping(save_and_die), pool=pool)
    runner.run(
        plan(tmp_path, output=tmp_path / "killed"), use_tqdm=False, client=(engines := Engines()), pool=in_this_process
    )
    assert len(engines.requests) == 76
