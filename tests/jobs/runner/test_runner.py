"""Jobs and datasets on real Ray, with stub engines."""

import json
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from safetensors.numpy import save_file

from rayform.cluster.deployment import Deployment
from rayform.jobs.api.dataset import map_dataset
from rayform.jobs.steps.task_list import read_tasks_for
from rayform.jobs.store import manifest
from rayform.params.config import EngineConfig
from tests.jobs.store.test_folder import awkward_table, write_all
from tests.jobs.support import MODEL, YES_OR_NO, numbered, output, plan, png, run, shard_files, write_input
from tests.support.clusters import is_running, live_actors, wait_for
from tests.support.stub import Stub, prompt_text

pytestmark = pytest.mark.usefixtures("private_ray")


def noise(request, seed, sample):
    return f"{request.params.seed} {request.salt} {sample}"


def process_id(request, seed, sample):
    return str(os.getpid())


def date(request, seed, sample):
    return request.prompt.now[:7]


def no_room(engine):
    raise MemoryError("no room for the cache")


def test_bad_rows_fail_alone_and_rows_bring_their_own_schemas(tmp_path):
    def schema(**properties):
        own = {"type": "object", "properties": properties, "required": list(properties)}
        return json.dumps({"structured_outputs": {"json": own}})

    rows = [
        ("yes", None),
        (None, None),
        ("!fail", None),
        ("", None),
        ('{"cold": true}', schema(cold={"type": "boolean"})),
        ("broken", schema(pair={"type": "string", "pattern": "("})),
        ("bad params", '{"top_p": 2}'),
        ('{"pair": "a a"}', schema(pair={"type": "string", "pattern": r"^([a-z]+) \1$"})),
    ]
    write_input(tmp_path, dict(zip(["text", "params"], zip(*rows, strict=True), strict=True)))
    summary = run(tmp_path, params_column="params", sampling_params=YES_OR_NO, answer_prefix="", shard_rows=3)
    table = output(tmp_path)
    assert table["valid"].to_pylist() == [True, False, False, True, True, False, False, True]
    assert table["parsed"].to_pylist() == ["yes", None, None, "no", '{"cold": true}', None, None, '{"pair": "a a"}']
    errors = table["error"].to_pylist()
    assert (errors[1], "pair" in errors[5], "top_p" in errors[6]) == ("column 'text' is null", True, True)
    assert (summary.rows, summary.valid) == (8, 4)


def test_one_small_shard_spreads_over_all_replicas_and_shows_its_progress(tmp_path, capsys):
    write_input(tmp_path, numbered(64))
    run(tmp_path, Stub(seconds=0.1, answer=process_id), engine={"replicas": 2, "cpus_per_replica": 1}, use_tqdm=True)
    shares = Counter(output(tmp_path)["generated_text"].to_pylist())
    assert len(shares) == 2
    assert min(shares.values()) >= 16
    assert "/64 rows" in capsys.readouterr().err


def test_a_finished_job_leaves_no_stage_behind(tmp_path):
    write_input(tmp_path, {"text": ["long " * 100] * 1000})
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run, tmp_path, Stub(seconds=0.002))
        stages = wait_for(lambda: live_actors("MapWorker(MapBatches(ShardFeeder))"))
        assert job.result().valid == 1000
    wait_for(lambda: not any(map(is_running, stages)))


def test_engines_hold_rows_of_many_small_shards_at_once(tmp_path):
    def hold_until_full(engine):
        step = engine.step
        engine.step = lambda: step() if len(engine.requests) >= 16 or engine.counts.prompt_tokens else []

    write_input(tmp_path, numbered(40))
    assert run(tmp_path, Stub(on_start=hold_until_full), shard_rows=2, engine={"max_num_seqs": 16}).valid == 40


def test_a_resumed_job_runs_only_what_is_missing_with_the_same_noise(tmp_path):
    write_input(tmp_path, numbered(13))
    job = {"shard_rows": 4, "limit": 12, "sampling_params": {"n": 2}}
    run(tmp_path, Stub(answer=noise), engine={"seed": 3}, **job)
    whole, (first, second, third) = output(tmp_path), shard_files(tmp_path)
    assert whole["generated_text"].to_pylist() == [f"3 {row} {sample}" for row in range(12) for sample in range(2)]

    # Killed halfway through writing the second file.
    (tmp_path / "out" / f".rayform-{'0' * 32}.tmp").write_bytes(second.read_bytes()[:100])
    second.unlink()
    (tmp_path / "out" / "_SUCCESS").unlink()
    assert len(output(tmp_path)) == 16
    untouched = [first.stat(), third.stat()]
    summary = run(tmp_path, Stub(answer=noise), engine={"seed": 3, "replicas": (0, 2)}, **job)
    assert (summary.rows, summary.resumed_rows, summary.valid) == (12, 8, 24)
    assert [first.stat().st_mtime_ns, third.stat().st_mtime_ns] == [stat.st_mtime_ns for stat in untouched]
    assert output(tmp_path) == whole

    # Killed after the last file: no engine is needed.
    (tmp_path / "out" / "_SUCCESS").unlink()
    assert run(tmp_path, Stub(on_start=lambda _: 1 / 0), engine={"seed": 3}, **job).resumed_rows == 12
    assert len(list((tmp_path / "out").iterdir())) == 6


def test_no_row_is_lost_when_a_worker_and_the_stage_die(tmp_path):
    write_input(tmp_path, numbered(60))
    stub = Stub(seconds=0.05, kill_once=("Is 9 ", tmp_path / "killed"))
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run, tmp_path, stub, shard_rows=4, engine={"max_num_seqs": 2})
        wait_for(lambda: job.done() or shard_files(tmp_path))
        [stage] = live_actors("MapWorker(MapBatches(ShardFeeder))")
        os.kill(stage, signal.SIGKILL)
        assert job.result().valid == 60
    assert (tmp_path / "killed").exists()
    assert output(tmp_path)["generated_text"].to_pylist() == numbered(60)["text"]


def test_a_job_whose_rows_all_fail_stops_early(tmp_path):
    write_input(tmp_path, {"text": ["!fail"] * 100_000})
    with pytest.raises(RuntimeError, match="the first 500 rows all failed, most often with: the prompt asked to fail"):
        run(tmp_path, Stub(seconds=0.001), shard_rows=500)
    assert len(shard_files(tmp_path)) < 100
    assert not (tmp_path / "out" / "_SUCCESS").exists()


def test_nulls_that_sort_first_do_not_stop_a_job(tmp_path):
    write_input(tmp_path, {"text": [None] * 1500 + ["a"]})
    assert run(tmp_path, shard_rows=500).valid == 1


def test_a_corrupt_file_is_named_and_the_shards_before_it_stay(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        pq.write_table(pa.table(numbered(8)), tmp_path / "in" / f"{name}.parquet")
    with (tmp_path / "in" / "b.parquet").open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 50)
    with pytest.raises(ValueError, match=r"cannot read .*b\.parquet"):
        run(tmp_path, input=tmp_path / "in", shard_rows=4)
    assert output(tmp_path)["id"].to_pylist() == list(range(8))


def test_an_engine_that_cannot_start_fails_the_job_with_its_cause(tmp_path):
    write_input(tmp_path, numbered(8))
    with pytest.raises((RuntimeError, MemoryError), match="no room for the cache"):
        run(tmp_path, Stub(on_start=no_room), engine={"replicas": (0, 1)})
    assert not shard_files(tmp_path)


def test_overwrite_keeps_the_earlier_answers_until_an_engine_runs(tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    write_input(tmp_path, numbered(8))
    write_all(plan(tmp_path, shard_rows=2))
    earlier = contents()
    for replicas in (1, (0, 1)):
        with pytest.raises(RuntimeError, match="no room for the cache"):
            run(tmp_path, Stub(on_start=no_room), prompt="#{id}", engine={"replicas": replicas}, overwrite=True)
        assert contents() == earlier

    run(tmp_path, prompt="#{id}", engine={"replicas": (0, 1)}, overwrite=True)
    assert output(tmp_path)["generated_text"].to_pylist() == [f"#{row}" for row in range(8)]
    assert run(tmp_path, prompt="#{id}").resumed_rows == 8


def test_a_job_keeps_others_out_and_mends_the_parts_that_come_to_harm_while_it_runs(tmp_path):
    gate = tmp_path / "gate"

    def hold_the_last_row(request, seed, sample):
        while "Is 7 " in prompt_text(request) and not gate.exists():
            time.sleep(0.05)
        return prompt_text(request)

    write_input(tmp_path, numbered(8))
    job = {"shard_rows": 1, "engine": {"max_num_seqs": 1}}
    with ThreadPoolExecutor() as threads:
        running = threads.submit(run, tmp_path, Stub(seconds=0.01, answer=hold_the_last_row), **job)
        try:
            wait_for(lambda: running.done() or len(shard_files(tmp_path)) >= 4)
            for other in (job, {"prompt": "{id}", "overwrite": True}):
                with pytest.raises(ValueError, match="in use by another job"):
                    run(tmp_path, **other)
            first, second, third, fourth, *_ = shard_files(tmp_path)
            first.unlink()
            second.write_bytes(second.read_bytes()[:100])
            third.write_bytes(fourth.read_bytes())
        finally:
            gate.touch()
        summary = running.result()
    assert (summary.rows, summary.valid, summary.resumed_rows) == (8, 8, 0)
    assert output(tmp_path)["generated_text"].to_pylist() == numbered(8)["text"]


def test_a_resume_keeps_the_model_and_the_date_and_asks_only_for_the_rows_left(tmp_path, monkeypatch):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    weights = model / "model.safetensors"
    save_file({"w": np.zeros(4)}, weights)
    write_input(tmp_path, numbered(34))
    job = {"model": model, "shard_rows": 32, "engine": {"replicas": (0, 2), "max_num_seqs": 4, "cpus_per_replica": 1}}
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "datetime", Mock(wraps=datetime, now=lambda: datetime.fromtimestamp(1e9)))
        run(tmp_path, Stub(answer=date), **job)

    save_file({"w": np.ones(4)}, weights)
    for _ in ("finished", "half done"):
        with pytest.raises(ValueError, match=r"model has changed; .*weights"):
            run(tmp_path, Stub(answer=date), **job)
        (tmp_path / "out" / "part-000001.parquet").unlink(missing_ok=True)

    save_file({"w": np.zeros(4)}, weights)
    starts = tmp_path / "starts"
    starts.mkdir()
    run(tmp_path, Stub(seconds=1, answer=date, on_start=lambda _: (starts / str(os.getpid())).touch()), **job)
    assert len(list(starts.iterdir())) == 1
    assert output(tmp_path)["generated_text"].to_pylist() == ["2001-09"] * 34


def test_a_resume_runs_the_commit_of_the_first_run(tmp_path):
    def revision(engine):
        engine.stub.answer = lambda *_: engine.config.revision

    write_input(tmp_path, numbered(2))
    write_all(plan(tmp_path, shard_rows=1))
    shard_files(tmp_path)[1].unlink()
    path, commit = tmp_path / "out" / "_manifest.json", "c0ffee" + "0" * 34
    identity = {"commit": commit, "tokenizer_commit": commit}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_identity": identity}))
    run(tmp_path, Stub(on_start=revision, uses_hub=True), shard_rows=1)
    assert output(tmp_path)["generated_text"].to_pylist() == ["yes", commit]


@pytest.fixture(scope="module")
def stage(private_ray):
    config = EngineConfig(model=MODEL, max_num_seqs=8)
    with Deployment(config, Stub(answer=noise)) as deployment:

        def mapped(dataset, **task):
            tasks = read_tasks_for(config, task)
            return map_dataset(dataset, tasks, dict.fromkeys(tasks.tasks, deployment.client))

        yield mapped


def test_two_stages_between_a_filter_and_a_write(stage, tmp_path):
    rows = ray.data.range(100, override_num_blocks=10).filter(lambda row: row["id"] % 2 == 0 and row["id"] >= 20)
    first = stage(rows, prompt="{id}", sampling_params={"n": 2})
    stage(first, prompt="{generated_text}", sampling_params=YES_OR_NO, output_prefix="b_").write_parquet(tmp_path)
    table = pq.read_table(tmp_path).sort_by("id")
    assert table["id"].to_pylist() == sorted(list(range(20, 100, 2)) * 2)
    assert len(set(table["generated_text"].to_pylist())) == 80
    assert set(table["b_parsed"].to_pylist()) == {"no"}
    assert "row_index" not in table.column_names


def test_a_dataset_keeps_its_types_and_equal_prompts_share_their_noise(stage):
    rows = pa.concat_tables([awkward_table()] * 7)
    answers = stage(ray.data.from_blocks([rows.slice(0, 2), rows.slice(2)]), prompt="{text}")
    table = pa.concat_tables(answers.iter_batches(batch_size=None, batch_format="pyarrow"))
    for name in rows.column_names:
        assert table[name].type == rows[name].type
        assert sorted(map(str, table[name])) == sorted(map(str, rows[name]))
    assert len(set(table["generated_text"].to_pylist())) == 3


def test_rows_that_differ_only_in_their_image_get_their_own_noise(stage):
    scans = [png("red"), png("blue"), png("red"), None]
    rows = ray.data.from_arrow(pa.table({"id": range(4), "scan": scans}))
    answers = sorted(stage(rows, prompt="What is it?", image_columns=["scan"]).take_all(), key=lambda row: row["id"])
    red, blue, red_again, _ = (row["generated_text"] for row in answers)
    assert red == red_again != blue
    assert [row["error"] for row in answers] == [None, None, None, "column 'scan' is null"]
    assert [row["scan"] for row in answers] == scans


def test_a_dataset_of_conversations_is_lazy_and_checked_at_once(stage):
    rows = ray.data.from_items([{"chat": [{"role": "user", "content": "hi"}], "own": '{"seed": 9}'}])
    with pytest.raises(ValueError, match="did you mean 'chat'"):
        stage(rows, messages_column="chats")
    stage(rows.map(lambda row: 1 / 0), messages_column="chat")
    [row] = stage(rows, messages_column="chat", params_column="own").take_all()
    assert row["generated_text"].startswith("9 ")
