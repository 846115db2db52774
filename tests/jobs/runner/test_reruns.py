"""Incremental runs and retries, on real Ray with stub engines."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import datasets
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data

import tests.releases
from rayform import LLM, BatchJob
from rayform.cluster.deployment import Deployment
from rayform.jobs.api.lent_engines import on_engines_of
from rayform.jobs.cli.job_file import read_job
from rayform.jobs.cli.main import main
from rayform.jobs.runner import runner
from rayform.jobs.runner.settings import Settings
from rayform.jobs.sources.source import InputFile
from rayform.jobs.store.layout import default_shard_rows
from tests.jobs.runner.support import Engines, in_this_process
from tests.jobs.support import MODEL, numbered, output, plan, run, shard_files, write_input
from tests.releases.test_folder_of_0_1 import job, returned
from tests.support.clusters import wait_for
from tests.support.stub import Stub, prompt_text


def answer(request, seed, sample):
    return returned(request, seed, sample) if "Loan" in prompt_text(request) else str(os.getpid())


@pytest.fixture(scope="module")
def llm(private_ray):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayform.jobs.api.llm.Deployment", lambda config: Deployment(config, Stub(answer=answer)))
        with LLM(MODEL, dtype="float32") as llm:
            yield llm


def test_a_job_runs_on_the_engines_of_an_llm_and_records_their_settings(llm, tmp_path):
    write_input(tmp_path, numbered(5))
    job = {"model": MODEL, "input": tmp_path / "in.parquet", "output": tmp_path / "out", "prompt": "{text}"}
    assert BatchJob(**job, engine={"replicas": 7}).run(llm=llm).valid == 5
    [replica] = llm.stats().replicas
    assert set(output(tmp_path)["generated_text"].to_pylist()) == {str(replica.pid)}
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["engine"] == {"dtype": "float32"}
    assert BatchJob(**job, engine={"dtype": "float32"}).run().resumed_rows == 5
    for other, name in (({"model": "gpt2"}, "model"), ({"engine": {"dtype": "float16"}}, "dtype")):
        with pytest.raises(ValueError, match=f"the job's {name} is .*, but the llm's is"):
            BatchJob(**job | other).run(llm=llm)
    with pytest.raises(ValueError, match="llm must be an LLM"):
        BatchJob(**job).run(llm=MODEL)


def test_a_job_takes_the_seed_of_the_llm_unless_it_has_its_own(llm, monkeypatch):
    monkeypatch.setattr(llm._deployment.config, "seed", 5)
    job = {"model": MODEL, "input": "in", "output": "out", "prompt": "{text}"}
    own = [{}, {"engine": {"seed": 0}}, {"sampling_params": {"seed": 2}}]
    lent = [on_engines_of(llm, Settings.from_arguments(job | each))[0] for each in own]
    assert [settings.steps.first.sampling_params.seed for settings in lent] == [5, 0, 2]


@pytest.fixture(scope="module")
def released(private_ray, tmp_path_factory):
    """The folder of the first release, which was killed halfway, after an append and a retry in one run."""
    folder = shutil.copytree(Path(tests.releases.__file__).parent / "0.1", tmp_path_factory.mktemp("old") / "job")
    before = output(folder)
    (folder / "early.jsonl").write_text((folder / "loans.jsonl").read_text().splitlines()[0].replace("11", "31"))
    params = read_job(folder / "job.yaml")["sampling_params"] | {"max_tokens": 500}
    changes = {"input": folder / "*.jsonl", "append": True, "retry": True, "sampling_params": params}
    return folder, before, run(folder, Stub(answer=answer), **job(folder) | changes)


def test_a_folder_of_the_first_release_is_appended_to_and_retried(released):
    folder, before, summary = released
    after = output(folder)
    assert (summary.rows, summary.resumed_rows, summary.retried, summary.valid) == (8, 4, 2, 14)
    assert after["id"].to_pylist()[::2] == [11, 12, 13, 14, 15, 16, 17, 31]
    assert after["row_index"].to_pylist()[::2] == list(range(8))
    assert all(line in after.to_pylist() for line in before.to_pylist() if line["valid"])
    assert [pq.read_schema(part) for part in shard_files(folder)] == [before.schema] * 5


def test_every_reader_opens_a_folder_with_its_report_and_summary(released):
    out = released[0] / "out"
    main(["report", str(out)])
    assert {"_report.html", "_summary.json", "_manifest.json", "_SUCCESS"} < {path.name for path in out.iterdir()}
    parts = f"{out}/*.parquet"
    for parsed in (
        pd.read_parquet(out)["parsed"].tolist(),
        pl.read_parquet(parts)["parsed"].to_list(),
        [cell for (cell,) in duckdb.read_parquet(parts).select("parsed").fetchall()],
        datasets.Dataset.from_list(pq.read_table(out).to_pylist(maps_as_pydicts="strict"))["parsed"],  # It has no maps.
        [row["parsed"] for row in ray.data.read_parquet(str(out)).take_all()],
    ):
        assert sorted(cell["loan"] for cell in parsed if cell) == sorted([11, 13, 14, 15, 16, 17, 31] * 2)


@pytest.mark.parametrize("shard_rows", [1, 9])
def test_datasets_tells_the_parts_from_the_json_files(tmp_path, run_here, monkeypatch, shard_rows):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # It would ping a server.
    write_input(tmp_path, numbered(2))
    run_here(input=tmp_path / "in.parquet", shard_rows=shard_rows)
    main(["report", str(out := tmp_path / "out")])
    assert list(datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))["id"]) == [0, 1]
    assert len(pd.read_parquet(out)) == 2


@pytest.mark.slow
def test_ctrl_c_saves_the_finished_answers_of_an_open_shard_and_reuse_reaches_the_actors(tmp_path, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A run in the background ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def answer(request, seed, sample):
        with (tmp_path / "answered").open("a") as file:
            file.write("x")
        return "yes"

    def interrupt():
        wait_for(lambda: (tmp_path / "answered").exists() and (tmp_path / "answered").stat().st_size >= 24)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)

    texts = [f"row {row}" for row in range(24)]
    write_input(tmp_path, {"text": [*texts, "!hang"]})
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Stub(answer=answer))
    engines = Engines()
    runner.run(plan(tmp_path), use_tqdm=False, client=engines, pool=in_this_process)
    assert len(engines.requests) == 1
    write_input(tmp_path, {"text": ["new", *texts]})
    assert run(tmp_path, output=tmp_path / "new", reuse=tmp_path / "out").reused_rows == 24


@pytest.mark.parametrize(
    ("rows", "row_bytes", "expected"),
    [(0, 0, 2000), (700_000, 50, 2000), (1_300_000, 50, 6000), (10**8, 50, 10_000), (10**8, 3000, 2000)],
)
def test_only_many_small_rows_get_larger_shards(rows, row_bytes, expected):
    assert default_shard_rows([InputFile("a.parquet", rows * row_bytes, rows, "")]) == expected


def test_a_resume_keeps_the_size_of_the_shards(tmp_path, run_here):
    pq.write_table(pa.table({"text": list("abcde")}), tmp_path / "in/a.parquet")
    run_here(shard_rows=2)
    (tmp_path / "out/part-000001.parquet").unlink()
    assert run_here(shard_rows=None).resumed_rows == 3
