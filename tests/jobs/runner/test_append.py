"""New files join an output, with no Ray."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.sources.json_lines import JsonLines
from rayform.jobs.sources.parquet import Parquet
from rayform.jobs.store.folder import OutputFolder
from tests.jobs.runner.test_audit import as_format_1, contents, long_input, swap_rows
from tests.jobs.support import output, plan, png, shard_files


def add(folder, stem, count, **columns):
    table = pa.table({"text": pa.array([f"{stem}{row}" for row in range(count)], pa.string()), **columns})
    pq.write_table(table, folder / f"in/{stem}.parquet")


def answers(folder):
    return output(folder)["generated_text"].to_pylist()


def test_new_rows_go_on_from_the_last_wherever_their_names_sort(tmp_path, run_here):
    add(tmp_path, "m", 4)
    run_here(append=True)
    old = {part: part.stat().st_mtime_ns for part in shard_files(tmp_path)}
    for stem, count in (("z", 1), ("a", 3), ("e", 0)):
        add(tmp_path, stem, count)
    with pytest.raises(ValueError, match=r"a\.parquet is new.*--append"):
        run_here()
    summary = run_here(append=True)
    assert (summary.rows, summary.resumed_rows, len(run_here.engines.requests)) == (8, 4, 4)
    names = ["m0", "m1", "m2", "m3", "a0", "a1", "a2", "z0"]
    assert answers(tmp_path) == [f"{name} {row_index} 0" for row_index, name in enumerate(names)]
    assert output(tmp_path)["row_index"].to_pylist() == list(range(8))
    assert {part: part.stat().st_mtime_ns for part in old} == old

    whole = output(tmp_path)
    for part in shard_files(tmp_path)[1:3]:
        part.unlink()
    run_here()
    assert output(tmp_path) == whole


@pytest.mark.parametrize(("suffix", "reader"), [("jsonl", JsonLines), ("parquet", Parquet)])
def test_it_reads_neither_old_parts_nor_old_files_but_notices_any_edit(tmp_path, run_here, monkeypatch, suffix, reader):
    (tmp_path / "in").rmdir()
    edited = long_input(tmp_path, suffix)
    run_here()
    shutil.copy(tmp_path / f"in/a.{suffix}", tmp_path / f"in/c.{suffix}")
    opened, scan, tables = [], reader.scan, reader.tables
    with monkeypatch.context() as patch:
        patch.setattr(reader, "scan", lambda self, paths, *more: opened.extend(paths) or scan(self, paths, *more))
        patch.setattr(reader, "tables", lambda self, path: opened.append(path.split("/")[-1]) or tables(self, path))
        for name in ("content", "open"):
            patch.setattr(OutputFolder, name, lambda *_: pytest.fail("it read rows of the output"))
        assert run_here(append=True).rows == 14
    assert set(opened) == {f"c.{suffix}"}

    swap_rows(edited)  # With its size, its end and its time as they were.
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=rf"b\.{suffix} was edited"):
        run_here(append=True)
    assert contents(tmp_path) == before
    swap_rows(edited)
    (tmp_path / f"in/a.{suffix}").unlink()  # It shares a part with the other, which is compared all the same.
    assert run_here(append=True).rows == 14


def test_a_seen_file_that_grew_is_refused_by_name_and_nothing_changes(tmp_path, run_here):
    add(tmp_path, "a", 2)
    run_here()
    before = contents(tmp_path)
    add(tmp_path, "a", 3)
    add(tmp_path, "b", 1)
    with pytest.raises(ValueError, match=r"a\.parquet had 2 rows"):
        run_here(append=True)
    assert contents(tmp_path) == before


def test_files_that_are_gone_keep_their_rows_even_if_none_is_left(tmp_path, run_here):
    for stem in "ab":
        add(tmp_path, stem, 2)
        run_here(append=True, input=tmp_path / f"in/{stem}.parquet")
        (tmp_path / f"in/{stem}.parquet").unlink()
    for location in ("in", "in/*.parquet"):
        assert run_here(append=True, input=tmp_path / location).rows == 4
    with pytest.raises(ValueError, match="found no"):
        run_here(append=True, input=tmp_path / "misspelt")
    shard_files(tmp_path)[0].unlink()
    with pytest.raises(ValueError, match=r"a\.parquet is gone, and part-000000\.parquet must be made from it"):
        run_here(append=True)
    assert "_SUCCESS" not in contents(tmp_path)


def test_a_lone_file_under_another_name_is_not_added_again(tmp_path, run_here):
    add(tmp_path, "a", 2)
    run_here()
    (tmp_path / "in/a.parquet").rename(tmp_path / "in/b.parquet")
    assert run_here(append=True).rows == 2


@pytest.mark.parametrize(
    "mend", [lambda folder: add(folder, "c", 1), lambda folder: (folder / "in/c.parquet").unlink()]
)
def test_a_broken_file_that_ended_an_append_may_be_mended_or_removed(tmp_path, run_here, mend):
    add(tmp_path, "a", 2)
    run_here()
    add(tmp_path, "b", 4)
    add(tmp_path, "c", 5)
    with (tmp_path / "in/c.parquet").open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 30)
    with pytest.raises(ValueError, match=r"cannot read .*c\.parquet"):
        run_here(append=True)
    assert not {"_SUCCESS", "_summary.json"} & contents(tmp_path).keys()
    mend(tmp_path)
    run_here(append=True)
    names = ["a0", "a1", "b0", "b1", "b2", "b3", *["c0"] * (tmp_path / "in/c.parquet").exists()]
    assert answers(tmp_path) == [f"{name} {row_index} 0" for row_index, name in enumerate(names)]


@pytest.mark.parametrize(
    ("first", "later", "stored"),
    [
        ([1], None, None),
        ([1], pa.nulls(1), None),
        ([1], [2.0], 2),
        ([1.5], [2], 2.0),
        (["02134"], [10001], "10001"),
        (["a"], pa.array(["b"], pa.large_string()), "b"),
        (pa.array(["a"]).dictionary_encode(), ["b"], "b"),
        ([["a"]], [[]], []),
        ([{"a": 1, "b": 2}], [{"b": 3}], {"a": None, "b": 3}),
    ],
)
def test_later_files_take_the_types_of_the_first(tmp_path, run_here, first, later, stored):
    add(tmp_path, "a", 1, more=first)
    run_here()
    add(tmp_path, "b", 1, **{} if later is None else {"more": later})
    run_here(append=True)
    assert len({pq.read_schema(part) for part in shard_files(tmp_path)}) == 1
    assert output(tmp_path)["more"][1].as_py() == stored
    assert run_here().resumed_rows == 2


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({}, [1]),
        ({"more": [1]}, ["007"]),
        ({"more": [1]}, [1.5]),
        ({"more": pa.array([1], pa.int8())}, [300]),
        ({"more": pa.array([1], pa.float32())}, [0.1]),
        ({"more": [{"a": 1}]}, [{"a": 1, "b": 2}]),
    ],
)
def test_a_file_that_would_lose_a_value_is_refused_before_anything_changes(tmp_path, run_here, first, later):
    add(tmp_path, "a", 1, **first)
    run_here()
    before = contents(tmp_path)
    add(tmp_path, "b", 1, more=later)
    with pytest.raises(ValueError, match=r"cannot append b\.parquet .* 'more'"):
        run_here(append=True)
    assert contents(tmp_path) == before


def test_a_frame_that_was_filtered_joins_one_that_was_not(tmp_path, run_here):
    frame = pd.DataFrame({"text": list("abcd")})
    frame.to_parquet(tmp_path / "in/a.parquet")
    run_here()
    frame.iloc[[0, 1, 3]].to_parquet(tmp_path / "in/b.parquet")
    run_here(append=True)
    assert pd.read_parquet(tmp_path / "out")["text"].tolist() == list("abcdabd")


def test_an_output_with_no_rows_takes_the_types_of_the_first_that_come(tmp_path, run_here):
    add(tmp_path, "a", 0, more=pa.nulls(0))
    run_here(append=True)
    add(tmp_path, "b", 1, more=[5])
    run_here(append=True)
    assert output(tmp_path)["more"].to_pylist() == [5]


def test_a_folder_of_format_1_takes_new_files_though_an_old_one_is_gone(tmp_path, run_here):
    add(tmp_path, "b", 2)
    add(tmp_path, "c", 2)
    run_here()
    as_format_1(tmp_path)
    old = {part: part.read_bytes() for part in shard_files(tmp_path)}
    (tmp_path / "in/b.parquet").unlink()
    add(tmp_path, "a", 1)
    assert run_here(append=True).rows == 5
    assert answers(tmp_path)[-1] == "a0 4 0"
    assert {part: part.read_bytes() for part in old} == old


def test_a_job_follows_an_append_that_ended_after_it_was_planned(tmp_path, run_here):
    add(tmp_path, "a", 1)
    run_here()
    add(tmp_path, "c", 1)
    late = plan(tmp_path, input=tmp_path / "in", shard_rows=3, sampling_params={"max_tokens": 4}, append=True)
    add(tmp_path, "b", 1)
    run_here(append=True)
    late.refresh()
    assert [file.name[0] for file in late.layout.files] == ["a", "b", "c"]


def test_images_are_appended_and_an_edited_one_is_refused(tmp_path, run_here):
    for name in ("red", "blue"):
        (tmp_path / f"in/{name}.png").write_bytes(png(name))
        run_here(append=True, prompt="What?")
    assert [path.split("/")[-1] for path in output(tmp_path)["path"].to_pylist()] == ["red.png", "blue.png"]
    (tmp_path / "in/red.png").write_bytes(png("red")[:-1] + b"!")
    with pytest.raises(ValueError, match=r"red\.png was edited"):
        run_here(append=True, prompt="What?")
    for image in (tmp_path / "in").iterdir():
        image.unlink()
    assert run_here(append=True, prompt="What?").rows == 2
    assert json.loads(contents(tmp_path)["_manifest.json"])["appended_from"] == [1]


@pytest.mark.parametrize("other", ["limit", "sample_rows", "overwrite"])
def test_it_goes_with_no_option_that_drops_rows(run_here, other):
    with pytest.raises(ValueError, match=other):
        run_here(append=True, **{other: True if other == "overwrite" else 1})
