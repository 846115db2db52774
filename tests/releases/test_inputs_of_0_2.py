"""Folders that 0.2 began resume with the files, rows and types that it read, though today's readers find others.

0.2 wrote each folder under 0.2/inputs on a stub engine, and all but the first part was then removed. Never write them
again. Each `expected.json` has the input columns of 0.2's whole output.
"""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.jobs.runner.support import run_here  # noqa: F401
from tests.jobs.support import output, shard_files


@pytest.mark.parametrize(("name", "rows_today"), [("csv", None), ("jsonl", 5), ("names", None), ("periods", 4)])
def test_it_resumes_as_it_began(tmp_path, run_here, name, rows_today):  # noqa: F811
    shutil.copytree(Path(__file__).parent / "0.2/inputs" / name, tmp_path, dirs_exist_ok=True)
    expected, schema = json.loads((tmp_path / "expected.json").read_text()), pq.read_schema(shard_files(tmp_path)[0])
    job = {"shard_rows": 2, "sampling_params": {}, "min_valid": 0}
    for resumed_rows in (2, len(expected)):  # The second run reads the migrated manifest.
        assert run_here(**job).resumed_rows == resumed_rows
        assert output(tmp_path).select(list(expected[0])).to_pylist() == expected
        assert {pq.read_schema(path) for path in shard_files(tmp_path)} == {schema}
    if rows_today is None:
        with pytest.raises(ValueError, match=r"spark\.csv|prices\.xlsx"):
            run_here(**job, overwrite=True)
    else:
        assert run_here(**job, overwrite=True).rows == rows_today
