"""The second promise, for rayform 0.2 (981070d): its output folders and journals open whole, and resume.

0.2 wrote each of these and was killed. Only its claim on the folder was removed, since that names a machine. Never
write them again: they stand for those that users have. Each `expected` file has what 0.2 itself went on to answer.

0.2/quotes: a first run, a retry and half of an append, with quotes from merged chunks, on a stub engine.
0.2/choice: half of a first run, with a choice at the default temperature and a row for each chunk, on SmolLM2.
0.2/batch: half of a `rayform run-batch`, on SmolLM2.
"""

import json
import re
import shutil
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import yaml

from rayform import LLM, BatchJob
from tests.jobs.batch_api.support import read_results
from tests.jobs.support import MODEL, output, run, shard_files
from tests.support.stub import Stub, prompt_text

RELEASE = Path(__file__).parent / "0.2"


def copy(name, tmp_path):
    return shutil.copytree(RELEASE / name, tmp_path / "moved")


def job(folder):
    return yaml.safe_load((folder / "job.yaml").read_text()) | {"input": folder / "inbox", "output": folder / "out"}


def files(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in shard_files(folder)}


def expected(folder, stage):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))[stage]


def read_whole(folder, schema):
    """Return the rows of a finished output, after checking that all its parts have this schema."""
    assert (folder / "out/_SUCCESS").exists()
    assert {pq.read_schema(path) for path in shard_files(folder)} == {schema}
    return output(folder).to_pylist()


@pytest.mark.parametrize(("name", "rows", "valid"), [("quotes", 9, 7), ("choice", 6, 1)])
def test_a_half_finished_folder_opens_and_has_a_report(name, rows, valid, tmp_path, rayform):
    folder = copy(name, tmp_path)
    parts = str(folder / "out/*.parquet")
    assert (
        len(pd.read_parquet(folder / "out")) == len(pl.read_parquet(parts)) == len(duckdb.read_parquet(parts)) == rows
    )
    status, printed, _ = rayform("report moved/out --json")
    figures = json.loads(printed)
    assert (status, figures["samples"], figures["valid"], figures["finished"]) == (0, rows, valid, False)


def test_a_report_has_the_keys_that_it_had(tmp_path, rayform):
    copy("choice", tmp_path)
    figures = json.loads(rayform("report moved/out --json --gold-column text")[1])
    assert figures.keys() >= set(yaml.safe_load((RELEASE / "surface.yaml").read_text())["report keys"])


@pytest.mark.parametrize("name", ["quotes", "choice"])
def test_another_job_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="prompt was"):
        BatchJob(**job(copy(name, tmp_path)) | {"prompt": "{text}"}).run()


def find_loan(request, seed, sample):
    text = prompt_text(request)
    names, tools = re.findall("Ada|Bruno|Chloé|Dev", text), re.findall("ladder|drill|clamp|saw|trestle|spade", text)
    return json.dumps({"borrower": names[0] if names else None, "tools": tools}, ensure_ascii=False)


def test_an_append_of_quotes_from_chunks_resumes_and_takes_a_retry_and_another_append(tmp_path, private_ray):
    folder = copy("quotes", tmp_path)
    schema = pq.read_schema(shard_files(folder)[0])

    def go_on(stage, **arguments):
        before = files(folder)
        run(folder, Stub(answer=find_loan), **job(folder) | arguments)
        rows = read_whole(folder, schema)
        assert [row["row_index"] for row in rows] == list(range(len(rows)))
        for row, old in zip(rows, expected(folder, stage), strict=True):
            if row["id"] == 22:  # Its chunks name two borrowers, and a later release may choose the other.
                assert row["parsed"]["borrower"] in ("Ada", "Bruno")
                assert row["parsed"]["tools"] == json.loads(old["generated_text"])["tools"]
            else:
                spans = row["spans"] and [{key: span[key] for key in ("path", "start", "end")} for span in row["spans"]]
                assert {key: row[key] for key in old} | {"spans": spans} == old
        return {name for name, _ in before.items() - files(folder).items()}

    assert go_on("resumed", append=True) == set()
    assert go_on("retried", retry=True) == {"part-000001.parquet"}
    shutil.move(folder / "sunday.jsonl", folder / "inbox")
    assert go_on("appended", append=True) == set()


def test_a_choice_keeps_its_temperature_prompt_and_seeds_and_a_chunks_row_its_whole_text(tmp_path, private_ray):
    folder = copy("choice", tmp_path)
    old, schema, arguments = files(folder), pq.read_schema(shard_files(folder)[0]), job(folder)
    texts = pd.concat(pd.read_json(path, lines=True) for path in folder.glob("**/*.jsonl")).set_index("id")["text"]

    def go_on(stage, **changes):
        BatchJob(**arguments | changes).run(llm=llm, use_tqdm=False)
        rows, old_rows = read_whole(folder, schema), expected(folder, stage)
        assert [{key: row[key] for key in old_rows[0]} for row in rows] == old_rows
        assert [row["id"] for row in rows if row["valid"] and row["text"] != texts[row["id"]]] == []

    with LLM(MODEL, dtype="float32") as llm:
        go_on("resumed")
        assert files(folder).items() > old.items()
        go_on("retried", retry=True, sampling_params=arguments["sampling_params"] | {"max_tokens": 16})
        old = files(folder)
        shutil.move(folder / "sunday.jsonl", folder / "inbox")
        go_on("appended", append=True)
        assert files(folder).items() > old.items()


def test_a_killed_batch_file_resumes_from_its_journal(tmp_path, private_ray, rayform):
    folder = copy("batch", tmp_path)
    command = f"run-batch -i moved/requests.jsonl -o moved/results.jsonl --model {MODEL} --dtype float32"
    assert rayform(f"{command} --seed 1")[0] == 2
    status, _, log = rayform(command)
    assert (status, "resuming: 2 of 8 requests are answered" in log) == (0, True), log
    assert not list(folder.glob("*journal*"))

    new, old = (read_results((folder / name).read_text()) for name in ("results.jsonl", "expected.jsonl"))
    assert [(name, getattr(result, "choices", None)) for name, result in new] == [
        (name, getattr(result, "choices", None)) for name, result in old
    ]
