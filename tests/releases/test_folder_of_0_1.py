"""The second promise, for rayform 0.1: its output folders open whole, and resume.

rayform 0.1 (cd5f25a) wrote 0.1/out from 0.1/job.yaml, on a stub engine that held back the rows of the second and
the last shard, and was then killed. Never write that folder again: it stands for those that users have.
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

from rayform import BatchJob
from tests.jobs.support import output, run, shard_files
from tests.support.stub import Stub, prompt_text

ANSWER = {"action": "returned", "late": True, "deposit": 1.5, "due": "2031-04-01", "tools": []}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "0.1", tmp_path / "moved")


def job(folder):
    places = {"input": folder / "loans.jsonl", "output": folder / "out"}
    return yaml.safe_load((folder / "job.yaml").read_text()) | places


def returned(request, seed, sample):
    return json.dumps({"loan": int(re.search(r"Loan (\d+)", prompt_text(request))[1]), **ANSWER})


def test_it_resumes_to_every_row_once_under_one_schema(folder, private_ray):
    old = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in shard_files(folder)}
    schema = pq.read_schema(next(iter(old)))
    summary = run(folder, Stub(answer=returned), **job(folder))

    assert (summary.rows, summary.resumed_rows, summary.valid, summary.failed) == (7, 4, 12, 2)
    assert (folder / "out/_SUCCESS").exists()
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in old} == old
    assert [pq.read_schema(path) for path in shard_files(folder)] == [schema] * 4
    rows = output(folder).to_pylist()
    assert [(row["row_index"], row["id"], row["sample_index"]) for row in rows] == [
        (index, 11 + index, sample) for index in range(7) for sample in range(2)
    ]
    assert [row["parsed"] and (row["parsed"]["loan"], row["parsed"]["late"]) for row in rows[::2]] == [
        *[(11, False), None, (13, True), (14, True)],
        *[(15, False), (16, False), (17, True)],
    ]
    shards = str(folder / "out/*.parquet")
    assert (
        len(pd.read_parquet(folder / "out")) == len(pl.read_parquet(shards)) == len(duckdb.read_parquet(shards)) == 14
    )
    assert BatchJob(**job(folder)).run(use_tqdm=False).resumed_rows == 7


def test_it_opens_and_is_known_as_its_own_jobs(folder):
    assert output(folder)["row_index"].to_pylist() == [0, 0, 1, 1, 4, 4, 5, 5]
    with pytest.raises(ValueError, match="prompt was"):
        BatchJob(**job(folder) | {"prompt": "{text}"}).run()
