"""What a resume and the end of a job make of the parts that they find, with no Ray."""

import datetime
import json
import os
import random
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.runner.job_output import JobOutput
from rayform.jobs.runner.shards import Assignment, ShardRunner
from rayform.jobs.steps.parsed_types import Misfit
from rayform.jobs.steps.stored_types import StoredType, conformed
from rayform.jobs.store import parts
from tests.jobs.store.test_folder import SCHEMA, WRITERS, Fixed, write_all
from tests.jobs.support import numbered, output, plan, shard_files, write_input


def resume(folder, text="yes", **arguments):
    """The shards that had to run."""
    return write_all(plan(folder, **{"shard_rows": 4} | arguments), text, finish=True)


def as_format_1(folder, change=lambda table: table):
    """Rewrites the output as the first release wrote it: no stamps, and no provenance."""
    for part in shard_files(folder):
        pq.write_table(change(pq.read_table(part)), part)
    path = folder / "out" / "_manifest.json"
    manifest = json.loads(path.read_text())
    kept = ("model", "engine", "task", "limit", "shard_rows", "input")
    path.write_text(json.dumps({"format": 1} | {key: manifest[key] for key in kept}))


def contents(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def finish(request, tmp_path):
    def finish(**arguments):
        resume(tmp_path, **arguments)
        if request.param == 1:
            as_format_1(tmp_path)
        return shard_files(tmp_path)

    return finish


DAMAGE = {
    "emptied": lambda files: files[1].write_bytes(b""),
    "cut short": lambda files: files[1].write_bytes(files[1].read_bytes()[:-9]),
    "cut in the middle": lambda files: files[1].write_bytes(files[1].read_bytes()[:4] + files[1].read_bytes()[40:]),
    "with a zeroed footer": lambda files: files[1].write_bytes(
        bytes(files[1].stat().st_size - 8) + files[1].read_bytes()[-8:]
    ),
    "copied over": lambda files: shutil.copy(files[0], files[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_part_is_named_and_run_again(tmp_path, finish, damage, caplog):
    write_input(tmp_path, numbered(10))
    files = finish(sampling_params={"n": 2})
    whole = output(tmp_path)
    DAMAGE[damage](files)
    job = plan(tmp_path, shard_rows=4, sampling_params={"n": 2})
    with job.folder.owned():
        assert JobOutput(job).summary.rows == 6
    assert "_SUCCESS" not in contents(tmp_path)
    assert "part-000001.parquet" in caplog.text
    assert resume(tmp_path, sampling_params={"n": 2}) == [1]
    assert output(tmp_path) == whole


def test_a_part_of_format_1_that_lacks_a_sample_is_run_again(tmp_path):
    write_input(tmp_path, numbered(4))
    resume(tmp_path, sampling_params={"n": 2})
    as_format_1(tmp_path, lambda table: table.slice(0, 7))
    assert resume(tmp_path, sampling_params={"n": 2}) == [0]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("other/part-000001.parquet", "part-000001.parquet", "part-000001.parquet in .* by another job"),
        ("in.parquet", "part-000001.parquet", "part-000001.parquet in .* by another program"),
        ("out/part-000001.parquet", "part-000003.parquet", "holds part-000003.parquet, which is none"),
        ("out/part-000001.parquet", "part-000001 (1).parquet", r"holds part-000001 \(1\).parquet, which is none"),
    ],
)
def test_a_file_that_may_be_somebodys_work_is_refused_and_kept(tmp_path, source, target, message):
    write_input(tmp_path, numbered(10))
    resume(tmp_path)
    resume(tmp_path, prompt="{id}", output=tmp_path / "other")
    shutil.copy(tmp_path / source, tmp_path / "out" / target)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        resume(tmp_path)
    assert contents(tmp_path) | {"_SUCCESS": b""} == before
    assert "_SUCCESS" not in contents(tmp_path)


def test_a_part_that_another_program_rewrote_is_refused_though_it_kept_the_stamp(tmp_path):
    write_input(tmp_path, numbered(4))
    resume(tmp_path)
    [part] = shard_files(tmp_path)
    pq.write_table(pq.ParquetFile(part).read().take([0, 0, 2, 3]), part)
    with pytest.raises(ValueError, match="was written by another program"):
        resume(tmp_path)


def test_a_copy_of_a_part_of_format_1_is_refused_and_other_files_are_named(tmp_path, caplog):
    write_input(tmp_path, numbered(4))
    resume(tmp_path)
    as_format_1(tmp_path)
    extra = shutil.copy(shard_files(tmp_path)[0], tmp_path / "out" / "extra.parquet")
    with pytest.raises(ValueError, match=r"holds extra\.parquet"):
        resume(tmp_path)
    shutil.copy(tmp_path / "in.parquet", extra)
    assert resume(tmp_path) == []
    assert "also read extra.parquet" in caplog.text


def test_a_part_of_format_1_with_other_columns_is_refused(tmp_path):
    write_input(tmp_path, numbered(10))
    resume(tmp_path)
    as_format_1(tmp_path)
    first = shard_files(tmp_path)[0]
    pq.write_table(pq.read_table(first).drop_columns("id"), first)
    with pytest.raises(ValueError, match=r"part-000000\.parquet in .* has other columns"):
        resume(tmp_path)


def long_input(folder, suffix):
    """Two files, of which the second has rows before its last 64 KiB. Returns that one."""
    (folder / "in").mkdir()
    generator = random.Random(0)
    for name, count in (("a", 2), ("b", 10)):
        rows = [{"text": f"row-{name}{row}", "padding": generator.randbytes(8000).hex()} for row in range(count)]
        path = folder / "in" / f"{name}.{suffix}"
        if suffix == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), path, compression="none", write_statistics=False)
    return path


def swap_rows(path):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"row-b1", b"row-b_").replace(b"row-b3", b"row-b1"))
    path.write_bytes(path.read_bytes().replace(b"row-b_", b"row-b3"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_an_edit_of_the_same_size_is_refused_until_it_is_undone(tmp_path, finish, suffix):
    edited = long_input(tmp_path, suffix)
    files = finish(input=tmp_path / "in")
    whole = output(tmp_path)
    files[1].unlink()
    swap_rows(edited)
    with pytest.raises(ValueError, match=rf"b\.{suffix} was edited: .* part-000000\.parquet"):
        resume(tmp_path, input=tmp_path / "in")
    swap_rows(edited)
    copy = shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copy)
    assert resume(tmp_path, input=copy) == [1]
    assert output(tmp_path) == whole


def test_a_lone_input_file_may_get_another_name(tmp_path, finish):
    write_input(tmp_path, numbered(10))
    finish()[2].unlink()
    assert resume(tmp_path, input=(tmp_path / "in.parquet").rename(tmp_path / "moved.parquet")) == [2]


def test_an_edit_while_the_job_runs_is_refused_at_its_end(tmp_path):
    edited = long_input(tmp_path, "jsonl")
    job = plan(tmp_path, input=tmp_path / "in", shard_rows=4)
    with job.folder.owned():
        out = JobOutput(job)
        out.begin()
        for shard in job.layout.shards:
            ShardRunner(Fixed(), Assignment(job, out.writer, 0, [shard], frozenset(), 0, 1))(shard)
            if shard == 0:
                swap_rows(edited)
                os.utime(edited, (1e9, 1e9))
        with pytest.raises(ValueError, match=r"b\.jsonl was edited"):
            out.check()


@pytest.mark.parametrize("writer", WRITERS)
def test_format_1_is_read_once_and_its_parts_stay_as_they_are(tmp_path, writer, monkeypatch):
    job = {"shard_rows": 1, "sampling_params": {"n": 2}}
    WRITERS[writer](tmp_path / "in.parquet")
    resume(tmp_path, **job)
    as_format_1(tmp_path)
    first, second, third = shard_files(tmp_path)
    second.unlink()
    os.utime(first, (1e9, 1e9))
    kept = first.read_bytes(), third.read_bytes()
    assert resume(tmp_path, **job) == [1]
    assert (first.read_bytes(), third.read_bytes()) == kept
    assert pq.read_schema(second).equals(pq.read_schema(first), check_metadata=True)
    manifest = json.loads(contents(tmp_path)["_manifest.json"])
    assert (manifest["format"], len(manifest["adopted_parts"])) == (3, 2)
    assert datetime.datetime.fromisoformat(manifest["started_at"]).timestamp() == 1e9

    monkeypatch.setattr(parts, "row_groups", lambda *_: pytest.fail("it read rows of the output"))
    assert resume(tmp_path, **job) == []
    shutil.copy(first, third)
    assert resume(tmp_path, **job) == [2]


@pytest.mark.parametrize(
    ("parsed", "old", "new"),
    [(pa.string(), '{"n": 1}', '{"n": 2}'), (pa.struct({"n": pa.float64()}), {"n": 1.0}, {"n": 2.0})],
)
def test_a_folder_keeps_the_columns_and_types_that_an_earlier_version_gave_it(tmp_path, parsed, old, new):
    def as_earlier(table):
        table = table.drop_columns(["id", "reasoning"]).replace_schema_metadata({"from": "then"})
        table = table.set_column(0, "text", table["text"].cast(pa.dictionary(pa.int8(), pa.string())))
        return table.set_column(table.column_names.index("parsed"), "parsed", pa.array([old] * len(table), parsed))

    params = {"temperature": 0, "structured_outputs": {"json": SCHEMA}}
    write_input(tmp_path, numbered(8))
    resume(tmp_path, '{"n": 1}', sampling_params=params)
    as_format_1(tmp_path, as_earlier)
    first, second = shard_files(tmp_path)
    second.unlink()
    assert resume(tmp_path, '{"n": 2}', sampling_params=params) == [1]
    assert pq.read_schema(second).equals(pq.read_schema(first), check_metadata=True)
    assert output(tmp_path)["parsed"].to_pylist() == [old] * 4 + [new] * 4
    assert output(tmp_path)["text"].to_pylist() == numbered(8)["text"]


def test_rows_that_an_earlier_type_cannot_hold_are_refused():
    chunks = [pa.array([f"{letter}{number}" for number in range(100)]).dictionary_encode() for letter in "ab"]
    narrow = pa.schema({"shop": pa.dictionary(pa.int8(), pa.string())})
    assert conformed(pa.table({"shop": chunks[0]}), narrow)["shop"].to_pylist() == chunks[0].to_pylist()
    with pytest.raises(ValueError, match="'shop' does not fit"):
        conformed(pa.table({"shop": pa.chunked_array(chunks)}), narrow)


def test_an_answer_goes_into_an_earlier_type_only_unchanged():
    kind = {"n": pa.int64(), "on": pa.date32(), "any": pa.string(), "by": pa.map_(pa.string(), pa.list_(pa.bool_()))}
    stored = StoredType(pa.struct(kind | {"sum": pa.decimal128(6, 2)}))
    value = stored.from_text('{"n": 2.0, "on": "2031-07-09", "any": [1], "by": {"a": [true]}, "sum": 0.1}')
    assert pa.scalar(value, stored.arrow).as_py(maps_as_pydicts="strict") == {
        "n": 2,
        "on": datetime.date(2031, 7, 9),
        "any": "[1]",
        "by": {"a": [True]},
        "sum": Decimal("0.10"),
    }
    for text in ('{"n": 1.5}', '{"n": "1"}', '{"n": true}', f'{{"n": {2**70}}}', '{"on": "soon"}', '{"more": 1}', "[]"):
        with pytest.raises(Misfit):
            stored.from_text(text)


def test_a_job_with_no_valid_row_fails_each_time_and_keeps_its_rows(tmp_path):
    write_input(tmp_path, numbered(3))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"no row is valid, most often with: .*cannot hold"):
            resume(tmp_path, f'{{"n": {2**63}}}', sampling_params={"structured_outputs": {"json": SCHEMA}})
        assert len(output(tmp_path)) == 3
        assert "_SUCCESS" not in contents(tmp_path)
        (tmp_path / "out" / "_SUCCESS").touch()  # As the first release left it.
