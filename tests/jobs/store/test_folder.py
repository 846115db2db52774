"""The output's columns and its folder, with no Ray."""

import datetime
import json
import uuid
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform import BatchJob, CompletionOutput, RequestOutput
from rayform.jobs.runner.job_output import JobOutput
from rayform.jobs.runner.shards import Assignment, ShardRunner
from rayform.jobs.store.summary import Summary
from rayform.params.outputs import Logprob
from tests.jobs.support import MODEL, YES_OR_NO, numbered, output, plan, shard_files, write_input

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


def answered(text, samples=1, **fields):
    fields = {"token_ids": [7], "finish_reason": "stop", "valid": True} | fields
    return RequestOutput("0", None, [1, 2], [CompletionOutput(i, text, **fields) for i in range(samples)], True)


class Fixed:
    """Engines that give these outputs in turn, or else always this text."""

    def __init__(self, text="yes", outputs=()):
        self.text, self.outputs = text, iter(outputs)

    def run(self, requests, expected=None):
        for position, request in enumerate(requests):
            output = request
            if not isinstance(request, RequestOutput):
                output = next(self.outputs, None) or answered(self.text, request.params.n, parsed=self.text)
            output.request_id = str(position)
            yield output


def write_all(job, text="yes", *, finish=False, engines=None):
    """Commits every missing shard, as if each row had this answer, and returns their numbers."""
    with job.folder.owned():
        out = JobOutput(job)
        out.begin()
        ran = out.missing
        run = ShardRunner(engines or Fixed(text), Assignment(job, out.writer, 0, ran, frozenset(), 0, 1))
        for shard in ran:
            run(shard)
        if finish:
            out.check()
            out.finish()
    return ran


def added_types(job):
    return {field.name: field.type for field in job.pipeline.fields}


def awkward_table():
    moment = datetime.datetime(2031, 7, 9, 10, 11, 12, 13, datetime.UTC)
    return pa.table(
        {
            "text": pa.array(["a", "b", "c"], pa.large_string()),
            "id": pa.array([1, 2, 3], pa.int32()),
            "account": [2**53 + 1, None, 7],
            "unsigned": pa.array([2**64 - 1, None, 0], pa.uint64()),
            "weight": pa.array([0.1, None, 2], pa.float32()),
            "seen": pa.array([moment, None, moment], pa.timestamp("us", "Europe/Paris")),
            "nanos": pa.array([1, None, 3], pa.timestamp("ns")),
            "price": pa.array([Decimal("19.90"), None, Decimal("0.10")], pa.decimal128(8, 2)),
            "tags": [["a", "b"], None, []],
            "nested": [{"a": [{"b": 1}]}, {"a": None}, None],
            "blob": [b"\xff\0", None, b""],
            "nothing": pa.nulls(3),
            "level": pa.DictionaryArray.from_arrays(
                pa.array([2, None, 0], pa.int8()), ["lo", "mid", "hi"], ordered=True
            ),
            "a.b": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
            "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "key": pa.array([uuid.UUID(int=1).bytes, None, None], pa.uuid()),
        }
    )


def views():
    text = pa.array(["a string that is too long to be inlined", None, "c"], pa.string_view())
    return awkward_table().append_column("view", text).append_column("views", pa.StructArray.from_arrays([text], ["v"]))


WRITERS = {
    "pyarrow": lambda path: pq.write_table(views(), path),
    "pandas": lambda path: pd.DataFrame(
        {"text": pd.Categorical(["a", "b", "a"]), "n": pd.array([2**53 + 1, None, 1], "Int64")}, index=[5, 9, 6]
    ).to_parquet(path),
    "polars": lambda path: pl.from_arrow(awkward_table().drop_columns(["key"])).write_parquet(path),
    "duckdb": lambda path: duckdb.from_arrow(awkward_table()).write_parquet(str(path)),
}


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("writer", WRITERS)
def test_input_columns_keep_their_types_and_values(tmp_path, writer, samples):
    WRITERS[writer](tmp_path / "in.parquet")
    write_all(plan(tmp_path, shard_rows=2, sampling_params={"n": samples}))
    before, after = pq.read_table(tmp_path / "in.parquet"), output(tmp_path)
    assert after.column_names[: before.num_columns] == before.column_names
    for name in before.column_names:
        assert after[name].type == before[name].type
        assert [str(cell) for cell in after[name]] == [str(cell) for cell in before[name] for _ in range(samples)]
    assert after["row_index"].to_pylist() == [index for index in range(3) for _ in range(samples)]
    assert after["sample_index"].to_pylist() == list(range(samples)) * 3


def test_views_in_structs_fill_a_large_shard(tmp_path):
    texts = [f"a string that is too long to be inlined {number}" for number in range(1500)]
    column = pa.array([{"v": text} for text in texts], pa.struct({"v": pa.string_view()}))
    write_input(tmp_path, {"text": texts, "s": column}, write_batch_size=1500)
    write_all(plan(tmp_path, shard_rows=700))
    assert [row["v"] for row in output(tmp_path)["s"].to_pylist()] == texts


def test_every_reader_opens_the_folder(tmp_path):
    WRITERS["pandas"](tmp_path / "in.parquet")
    job = plan(tmp_path, shard_rows=2, sampling_params={"structured_outputs": {"json": SCHEMA}})
    write_all(job, '{"n": 4}', finish=True)
    frame = pd.read_parquet(tmp_path / "out")
    assert (frame.index.tolist(), frame["n"][5], frame["parsed"][6]) == ([5, 9, 6], 2**53 + 1, {"n": 4})
    files = f"{tmp_path}/out/*.parquet"
    assert pl.read_parquet(files)["parsed"].struct.field("n").sum() == 12
    assert duckdb.execute("select sum(parsed.n) from read_parquet(?)", [files]).fetchall() == [(12,)]


def test_each_outcome_has_its_columns_and_its_count(tmp_path):
    write_input(tmp_path, numbered(5))
    job = plan(tmp_path, sampling_params={"structured_outputs": {"json": SCHEMA}})
    outputs = [
        answered('{"n": 1.0}'),
        answered(f'{{"n": {2**63}}}'),
        answered('{"n', valid=False, finish_reason="length", error="cut off"),
        RequestOutput.failed(0, "it has 900 tokens"),
        RequestOutput.failed(0, "it has 901 tokens"),
    ]
    write_all(job, engines=Fixed(outputs=outputs))
    table = output(tmp_path)
    assert table["parsed"].to_pylist() == [{"n": 1}, None, None, None, None]
    assert table["valid"].to_pylist() == table["error"].is_null().to_pylist() == [True, False, False, False, False]
    assert table["generated_text"].to_pylist()[1:] == [f'{{"n": {2**63}}}', '{"n', None, None]
    assert str(Summary.of_shard(table, "")).splitlines()[:2] == [
        "5 rows: 1 valid, 1 cut off, 1 invalid, 2 failed",
        "  2 like: it has 900 tokens",
    ]


def test_probabilities_and_logprobs_are_there_only_when_asked_for(tmp_path):
    write_input(tmp_path, numbered(1))
    assert list(added_types(plan(tmp_path)))[-1] == "num_generated_tokens"
    job = plan(
        tmp_path, sampling_params={"logprobs": 1, "structured_outputs": {"choice": ["a"], "score_choices": True}}
    )
    step = {7: Logprob(-2.0, 3, "a"), 8: Logprob(-0.5, 1, "b")}
    write_all(job, engines=Fixed(outputs=[answered("a", parsed="a", logprobs=[step], probabilities={"a": 1.0})]))
    [row] = output(tmp_path).to_pylist(maps_as_pydicts="strict")
    top = {"token_id": 8, "token": "b", "logprob": -0.5, "rank": 1}
    assert row["logprobs"] == [{"token_id": 7, "token": "a", "logprob": -2.0, "rank": 3, "top": [top]}]
    assert row["probabilities"] == {"a": 1.0}


def test_parsed_stays_typed_unless_rows_can_change_the_constraint(tmp_path):
    write_input(tmp_path, numbered(1) | {"budget": [{"max_tokens": 4}], "anything": ["{}"]})
    params = {"structured_outputs": {"json": SCHEMA}}
    assert added_types(plan(tmp_path, sampling_params=params, params_column="budget"))["parsed"].num_fields == 1
    assert added_types(plan(tmp_path, sampling_params=params, params_column="anything"))["parsed"] == pa.string()


def test_a_prefix_lets_one_output_feed_the_next(tmp_path):
    write_input(tmp_path, numbered(2))
    write_all(plan(tmp_path), finish=True)
    second = {"input": tmp_path / "out", "output": tmp_path / "next", "prompt": "{generated_text}"}
    with pytest.raises(ValueError, match=r"already has 'row_index', .*output_prefix"):
        plan(tmp_path, **second)
    write_all(plan(tmp_path, **second, output_prefix="b_"), "no")
    [row, _] = pq.read_table(tmp_path / "next").to_pylist()
    assert (row["generated_text"], row["b_generated_text"]) == ("yes", "no")


def test_the_manifest_has_the_promised_format(tmp_path):
    write_input(tmp_path, numbered(3))
    write_all(plan(tmp_path, engine={"dtype": "float32", "replicas": 2, "seed": 5}, sampling_params=YES_OR_NO))
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    assert len(manifest["input"][0].pop("tail_sha256")) == 64
    assert len(manifest.pop("id")) == 32
    assert list(manifest.pop("input_versions")) == ["in.parquet"]
    assert datetime.datetime.fromisoformat(manifest.pop("started_at")).tzinfo is not None
    assert manifest == {
        "validator": "no class",
        "defaults": {"answer_prefix": 'Label: "'},
        "format": 3,
        "model": MODEL,
        "engine": {"dtype": "float32"},
        "task": {"prompt": "{text}", "sampling_params": YES_OR_NO | {"seed": 5}},
        "limit": None,
        "shard_rows": 2000,
        "input": [{"name": "in.parquet", "bytes": (tmp_path / "in.parquet").stat().st_size, "rows": 3}],
    }


def schema_of(*names):
    return {"structured_outputs": {"json": {"type": "object", "properties": {name: {} for name in names}}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "other"}, "model was 'HuggingFaceTB.*' and is now 'other'"),
        ({"prompt": "{id}"}, "prompt was"),
        ({"limit": 2}, "limit was not set and is now 2"),
        ({"shard_rows": 1}, "shard_rows was 2000"),
        ({"engine": {"seed": 1}}, "seed was 0"),
        ({"engine": {"dtype": "float16"}}, "dtype was not set"),
        ({"sampling_params": schema_of("b", "a")}, "the JSON schema differs"),
    ],
)
def test_a_changed_job_is_refused_with_what_differs(tmp_path, change, message):
    write_input(tmp_path, numbered(3))
    write_all(plan(tmp_path, sampling_params=schema_of("a", "b")), "{}")
    with pytest.raises(ValueError, match=message):
        plan(tmp_path, **{"sampling_params": schema_of("a", "b")} | change)


def test_a_changed_input_is_refused_and_a_moved_one_is_not(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "x.jsonl").write_text('{"text": "one"}\n')
    write_all(plan(tmp_path, input=tmp_path / "a"))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert plan(tmp_path, input=moved, engine={"replicas": (0, 3), "max_num_seqs": 2}).folder.finished_shards() == {0}
    (moved / "x.jsonl").write_text('{"text": "two"}\n')
    (moved / "y.jsonl").write_text('{"text": "new"}\n')
    with pytest.raises(ValueError, match=r"x\.jsonl was edited; the input file y\.jsonl is new"):
        plan(tmp_path, input=moved)


@pytest.mark.parametrize(("content", "message"), [('{"format": 4}', "has format 4"), ("[", "damaged")])
def test_a_manifest_that_cannot_be_read_is_refused(tmp_path, content, message):
    write_input(tmp_path, numbered(1))
    write_all(plan(tmp_path))
    (tmp_path / "out" / "_manifest.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        plan(tmp_path)


def test_overwrite_deletes_only_rayforms_own_files(tmp_path):
    write_input(tmp_path, numbered(3))
    write_all(plan(tmp_path, shard_rows=1))
    for name in ("notes.txt", "part-mine.parquet", ".hidden", "_SUCCESS", f".rayform-{'0' * 32}.tmp"):
        (tmp_path / "out" / name).touch()
    write_all(plan(tmp_path, overwrite=True))
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"notes.txt", "part-mine.parquet", ".hidden", "_manifest.json", "part-000000.parquet"}


def test_a_folder_of_somebody_elses_data_is_never_written_to(tmp_path):
    write_input(tmp_path, numbered(1))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "part-000000.parquet").touch()
    with pytest.raises(ValueError, match="which rayform did not write"):
        plan(tmp_path, overwrite=True)


def test_a_job_cannot_overwrite_its_own_input(tmp_path):
    write_input(tmp_path, numbered(1))
    write_all(plan(tmp_path))
    (tmp_path / "link").symlink_to(tmp_path / "out")
    for source in (tmp_path / "out", shard_files(tmp_path)[0], tmp_path / "out" / "*.parquet", tmp_path / "link"):
        with pytest.raises(ValueError, match="output"):
            plan(tmp_path, input=source, overwrite=True, output_prefix="b_")


def test_a_full_disk_is_named_and_leaves_no_draft(tmp_path):
    resource = pytest.importorskip("resource")
    write_input(tmp_path, numbered(2000))
    job = plan(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write part-000000\.parquet in .*out"):
            write_all(job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["_manifest.json"]


def test_an_input_with_no_rows_gives_an_output_with_its_columns(tmp_path):
    write_input(tmp_path, {"text": pa.array([], pa.string())})
    assert (
        BatchJob(model=MODEL, input=tmp_path / "in.parquet", output=tmp_path / "out", prompt="{text}").run().rows == 0
    )
    assert output(tmp_path).column_names[:2] == ["text", "row_index"]
    assert (tmp_path / "out" / "_SUCCESS").exists()
