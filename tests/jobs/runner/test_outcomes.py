"""What a run tells a scheduler or a person, with no Ray: `min_valid`, the summary, and the estimate of a trial."""

import itertools
import json
from types import SimpleNamespace

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.runner import runner
from rayform.jobs.store.summary import Summary
from tests.jobs.runner.support import Engines
from tests.jobs.runner.test_audit import contents
from tests.jobs.support import output, shard_files


def write(folder, texts, stem="a"):
    pq.write_table(pa.table({"text": texts}), folder / f"in/{stem}.parquet")


def stored_summary(folder):
    return msgspec.json.decode(contents(folder)["_summary.json"], type=Summary)


def test_a_job_below_min_valid_writes_its_rows_and_its_summary_but_no_success(tmp_path, run_here):
    write(tmp_path, ["a"] * 7 + ["b needs 9"] * 18)
    assert run_here(min_valid=0.28) == stored_summary(tmp_path)
    assert "_SUCCESS" in contents(tmp_path)
    with pytest.raises(RuntimeError, match=r"only 7 of 25 samples are valid, and min_valid is 0\.29.*cut off"):
        run_here(min_valid=0.29)
    assert "_SUCCESS" not in contents(tmp_path)
    assert (len(output(tmp_path)), stored_summary(tmp_path).cut_off) == (25, 18)
    assert run_here(9, retry=True, min_valid=1) == stored_summary(tmp_path)
    assert "_SUCCESS" in contents(tmp_path)


def test_min_valid_of_zero_takes_a_job_with_no_valid_row(tmp_path, run_here):
    write(tmp_path, ["b needs 9"])
    with pytest.raises(RuntimeError, match="no row is valid"):
        run_here()
    assert stored_summary(tmp_path).cut_off == 1
    run_here(min_valid=0)
    assert "_SUCCESS" in contents(tmp_path)


def test_a_sample_keeps_its_rows_places_and_noise_through_a_resume_and_a_retry(tmp_path, run_here):
    for stem in "abc":
        write(tmp_path, [f"{stem}{row} needs {row % 6}" for row in range(20)], stem)
    run_here(output=tmp_path / "all")
    run_here(sample_rows=10)
    sample = output(tmp_path)
    places = sample["row_index"].to_pylist()
    assert places == sorted(set(places)) and len(places) == 10 and places[-1] - places[0] > 20
    assert sample == pq.read_table(tmp_path / "all").take(places)
    shard_files(tmp_path)[1].unlink()
    assert run_here(sample_rows=10).resumed_rows == 7
    assert output(tmp_path) == sample
    assert run_here(9, {"seed": 5}, sample_rows=10, retry=True).valid == 10
    assert output(tmp_path)["row_index"].to_pylist() == places
    with pytest.raises(ValueError, match="sample_rows was 10"):
        run_here(sample_rows=11)
    run_here(params={"seed": 5}, sample_rows=10, overwrite=True)
    assert output(tmp_path)["row_index"].to_pylist() != places
    assert run_here(sample_rows=99, overwrite=True).rows == 60


@pytest.mark.parametrize("trial", ["limit", "sample_rows"])
def test_a_trial_says_how_long_the_whole_input_would_take(tmp_path, run_here, monkeypatch, trial):
    write(tmp_path, ["a"] * 3000)
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=itertools.count(step=9).__next__))
    summary = run_here(**{trial: 3})
    assert str(summary).endswith("At this pace, the whole input of 3,000 rows would take about 2.5 hours")
    assert json.loads(contents(tmp_path)["_summary.json"])["estimated_seconds"] == 9000
    assert run_here(overwrite=True, shard_rows=3000).estimated_seconds is None


@pytest.mark.parametrize("steps", [{}, {"steps": {"gist": {}}}])
def test_the_summary_counts_valid_text_that_a_limit_ended(tmp_path, run_here, steps):
    class Rambling(Engines):
        def sample(self, request, index):
            sample = super().sample(request, index)
            sample.valid, sample.error = True, None
            return sample

    write(tmp_path, ["a"] * 3 + ["b needs 9"] * 4)
    summary = run_here(engines=Rambling(), **steps)
    assert (summary.valid, summary.unfinished, summary.cut_off) == (7, 4, 0)
    assert "A limit on tokens ended 4 of the valid answers" in str(summary)
