"""Samples that are not valid run again, with no Ray."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.steps import pipeline
from tests.jobs.runner.support import Engines
from tests.jobs.runner.test_audit import as_format_1, contents
from tests.jobs.store.test_folder import WRITERS
from tests.jobs.support import output, shard_files
from tests.support.stub import prompt_text


def write(folder, *texts):
    pq.write_table(pa.table({"text": texts}), folder / "in/a.parquet")


def manifest(folder):
    return json.loads(contents(folder)["_manifest.json"])


class CuttingOff(Engines):
    """Cuts off the samples that `is_cut` picks by their request and index."""

    def __init__(self, is_cut):
        super().__init__()
        self.is_cut = is_cut

    def sample(self, request, index):
        sample = super().sample(request, index)
        if self.is_cut(request, index):
            sample.valid, sample.finish_reason, sample.error = False, "length", "cut off"
        return sample


@pytest.mark.parametrize("piece_bytes", [1, 2**26])
def test_only_samples_that_are_not_valid_run_and_each_time_with_other_noise(
    tmp_path, run_here, monkeypatch, piece_bytes
):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", piece_bytes)
    write(tmp_path, "a needs 1 6 6", "b", "c needs 9", "d", "e", "f", None)
    run_here(params={"n": 3})
    first, sound = output(tmp_path).to_pylist(), shard_files(tmp_path)[1].stat().st_mtime_ns
    summary = run_here(7, {"n": 3, "temperature": 0.5}, retry=True)
    second = output(tmp_path).to_pylist()
    assert [(prompt_text(each)[0], each.params.n) for each in run_here.engines.requests] == [("a", 2), ("c", 3)]
    assert (summary.rows, summary.retried, summary.mended, summary.cut_off, summary.failed) == (7, 8, 2, 3, 3)
    assert "Retried 8 samples, and mended 2" in str(summary)
    assert [line["valid"] for line in second] == [True] * 6 + [False] * 3 + [True] * 9 + [False] * 3
    for before, after in zip(first, second, strict=True):
        assert all(before[name] == after[name] for name in ("text", "row_index", "sample_index"))
        assert (before == after) == (before["valid"] or before["text"] is None)
    assert shard_files(tmp_path)[1].stat().st_mtime_ns == sound

    run_here(7, {"n": 3, "temperature": 0.5}, retry=True)
    assert len({lines[6]["generated_text"] for lines in (first, second, output(tmp_path).to_pylist())}) == 3
    recorded = {"sampling_params": {"temperature": 0.5, "seed": 0, "max_tokens": 7}, "finished": True}
    assert manifest(tmp_path)["retries"] == [recorded] * 2
    assert manifest(tmp_path)["task"]["sampling_params"] == {"n": 3, "seed": 0, "max_tokens": 4}
    assert run_here(params={"n": 3}).valid == 15


def test_a_retry_that_was_stopped_goes_on_to_the_rows_of_an_undisturbed_one(tmp_path, run_here):
    write(tmp_path, *(f"r{row} needs {row}" for row in range(9)))
    for name in ("whole", "out"):
        run_here(1, output=tmp_path / name)
    run_here(2, retry=True, output=tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        run_here(2, retry=True, engines=CuttingOff(lambda request, _: "r7" in prompt_text(request) and 1 / 0))
    assert "_SUCCESS" not in contents(tmp_path)
    run_here(2, retry=True)
    assert [prompt_text(each)[:2] for each in run_here.engines.requests] == ["r6", "r7", "r8"]
    assert output(tmp_path) == pq.read_table(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {"n": 2}}, "n was not set"),
        ({"params": {"structured_outputs": {"choice": ["a"]}}}, "structured_outputs was not set"),
        ({"prompt": "{text}!"}, "prompt was"),
        ({"retry": False}, "max_tokens was 4 and is now 9.*--retry"),
    ],
)
def test_what_shapes_the_rows_may_not_change(tmp_path, run_here, change, message):
    write(tmp_path, "a", "b needs 9")
    run_here()
    with pytest.raises(ValueError, match=message):
        run_here(9, **{"retry": True} | change)


def test_it_may_close_answers_in_time_and_says_what_it_cannot_do(tmp_path, run_here, caplog):
    write(tmp_path, "a", "b needs 9")
    params = {"temperature": 0, "structured_outputs": {"regex": ".*"}}
    run_here(params=params)
    run_here(params=params, retry=True)
    assert "at temperature 0" in caplog.text
    closing = {"logprobs": 1, "structured_outputs": {"regex": ".*", "finish_within_max_tokens": True}}
    run_here(params=closing, retry=True)
    assert run_here.engines.requests[0].params.structured_outputs.finish_within_max_tokens
    assert manifest(tmp_path)["retries"][-1]["sampling_params"]["finish_within_max_tokens"]
    assert "logprobs are not stored" in caplog.text
    assert run_here(params=params).rows == 2


def test_with_nothing_to_retry_no_engine_runs_and_the_report_stays(tmp_path, run_here):
    write(tmp_path, "a", "b needs 9")
    run_here()
    for report_stays in (False, True):
        (tmp_path / "out/_report.html").touch()
        assert run_here(9, retry=True).retried == (not report_stays)
        assert ("_report.html" in contents(tmp_path)) == report_stays
    assert len(manifest(tmp_path)["retries"]) == 1


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_cells_of_any_type_stay_as_they_are_though_their_file_is_gone(tmp_path, run_here, writer, format_1):
    WRITERS[writer](file := tmp_path / "in/a.parquet")
    run_here(params={"n": 2}, engines=CuttingOff(lambda request, index: request.salt + index > 1))
    if format_1:
        as_format_1(tmp_path)
    before, schema = output(tmp_path), pq.read_schema(shard_files(tmp_path)[0])
    moved = file.rename(tmp_path / "a.parquet")
    assert run_here(params={"n": 2}, retry=True).mended == 3
    assert pq.read_schema(shard_files(tmp_path)[0]).equals(schema, check_metadata=True)
    for name in before.column_names[: before.column_names.index("generated_text")]:
        assert list(map(str, output(tmp_path)[name])) == list(map(str, before[name]))
    assert run_here(params={"n": 2}, input=moved).resumed_rows == 3


def test_a_row_that_its_file_could_not_give_stays_failed(tmp_path, run_here):
    (tmp_path / "in/a.csv").write_text("id,text\n" + "1,a\n" * 5)
    run_here()
    (tmp_path / "in/b.csv").write_text("id,text\n2,b\n3,one,too many\n4,c needs 9\n" + "5,d\n" * 20)
    assert run_here(append=True).failed == 1
    (tmp_path / "in/b.csv").unlink()
    summary = run_here(9, retry=True)
    assert (summary.retried, summary.mended, summary.failed) == (1, 1, 1)
    assert output(tmp_path)["valid"].to_pylist().index(False) == 6


@pytest.mark.parametrize("merges", [False, True])
def test_a_long_text_keeps_its_valid_chunks_and_samples(tmp_path, run_here, merges):
    write(tmp_path, "\n\n".join(f"Paragraph {word} is about five words." for word in ("one", "two", "three")), None)
    job = {"chunk_tokens": 10, "merge_chunks": merges, "params": {"n": 2, "structured_outputs": {"choice": ["a"]}}}
    run_here(**job, engines=CuttingOff(lambda request, index: "two" in prompt_text(request) and index == 1))
    before = output(tmp_path).to_pylist()
    summary = run_here(**job, retry=True)
    asked = [(prompt_text(each).split()[1], each.params.n) for each in run_here.engines.requests]
    assert asked == ([("one", 1), ("two", 1), ("three", 1)] if merges else [("two", 1)])
    assert (summary.rows, summary.mended, summary.failed) == (2, 1, 2)
    for old, new in zip(before, output(tmp_path).to_pylist(), strict=True):
        assert (old == new) == (old["finish_reason"] != "length")
        assert all(old.get(name) == new.get(name) for name in ("sample_index", "chunk_index", "chunk_start"))


def test_a_part_whose_rows_are_unreadable_is_named_and_kept(tmp_path, run_here):
    write(tmp_path, "a", "b needs 9")
    run_here()
    with shard_files(tmp_path)[0].open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 30)
    with pytest.raises(ValueError, match=r"part-000000\.parquet .* cannot be read"):
        run_here(9, retry=True)
    assert len(shard_files(tmp_path)) == 1
