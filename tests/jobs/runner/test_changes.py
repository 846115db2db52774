"""What a later run makes of a changed class, moved or compacted files, and columns that get their first value."""

import json
import random
import subprocess
import sys

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from rayform.jobs.store.folder import OutputFolder
from rayform.params.outputs import CompletionOutput
from tests.jobs.runner.support import Engines
from tests.jobs.runner.test_append import add
from tests.jobs.runner.test_audit import as_format_1, contents
from tests.jobs.support import output, png, shard_files
from tests.support.stub import prompt_text

LIMITS = {"most": 9}


def is_small(number):
    return number <= LIMITS["most"]


def class_with(most):
    class Count(pydantic.BaseModel):
        count: int

        @pydantic.field_validator("count")
        @classmethod
        def small(cls, count):
            assert count <= most
            assert is_small(count)
            return count

    return {"structured_outputs": {"json": Count}}


class Counting(Engines):
    """Answers with the last digit of the prompt."""

    def sample(self, request, index):
        text = json.dumps(value := {"count": int(prompt_text(request)[-1])})
        error = (
            None
            if isinstance(request.params.structured_outputs.json, str)
            else error_of(request.params.structured_outputs.json, text)
        )
        return CompletionOutput(index, text, [7], finish_reason="stop", valid=not error, error=error, parsed=value)


def error_of(schema, text):
    try:
        schema.model.model_validate_json(text)
    except pydantic.ValidationError:
        return "rejected"
    return None


@pytest.mark.parametrize("mode", [{}, {"append": True}, {"retry": True}])
@pytest.mark.parametrize("change", ["closure", "helper", "format 1"])
def test_a_class_that_rejects_stored_answers_is_refused(tmp_path, run_here, monkeypatch, mode, change):
    add(tmp_path, "a", 6)
    run_here(params=class_with(9) | {"temperature": 1}, engines=Counting())
    if change == "helper":
        monkeypatch.setitem(LIMITS, "most", 3)
    elif change == "format 1":
        as_format_1(tmp_path)
    with pytest.raises(ValueError, match=r"Count rejects the answer.*--reuse"):
        run_here(params=class_with(9 if change == "helper" else 3) | {"temperature": 1}, engines=Counting(), **mode)


def test_stored_answers_are_read_only_when_the_class_has_changed(tmp_path, run_here, monkeypatch):
    add(tmp_path, "a", 4)
    run_here(params=class_with(9), engines=Counting())
    run_here(params=class_with(5), engines=Counting(), append=True)  # It accepts them all.
    add(tmp_path, "b", 1)
    monkeypatch.setattr(OutputFolder, "open", lambda *_: pytest.fail("it read rows of the output"))
    assert run_here(params=class_with(5), engines=Counting(), append=True).valid == 5


def test_a_fingerprint_is_the_same_in_another_process():
    code = """
import datetime, enum, re, typing, pydantic
from rayform.params.fingerprint import fingerprint
WORDS, PATTERN = {"a", "b", "c", "d"}, re.compile("x+")
class Kind(enum.Enum):
    A = "a"
class Item(pydantic.BaseModel):
    name: typing.Annotated[str, pydantic.AfterValidator(lambda name: name in WORDS and PATTERN.match(name))]
class Order(pydantic.BaseModel):
    items: list[Item] = pydantic.Field(max_length=3)
    kind: Kind | None
    day: datetime.date
    parts: "list[Order]" = []
    @pydantic.model_validator(mode="after")
    def check(self):
        return self if self.kind in {"x", "y", "z"} else None
print(fingerprint(Order))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2))
    assert first == second != "None\n"


def test_a_logits_processor_is_known_by_its_code(tmp_path, run_here):
    def adding(bias):
        return {"logits_processors": [lambda tokens, logits: logits + bias]}

    add(tmp_path, "a", 2)
    run_here(params=adding(1))
    assert run_here(params=adding(1)).resumed_rows == 2
    with pytest.raises(ValueError, match="logits processor"):
        run_here(params=adding(2))


FILES = {
    "png": lambda name: png({"a": "red", "b": "blue", "c": "green"}[name]),
    "txt": lambda name: f"text {name}".encode(),
    "html": lambda name: f"<p>{name}</p>".encode(),
    "csv": lambda name: f"text\n{name}1\n{name}2\n".encode(),
    "jsonl": lambda name: f'{{"text": "{name}1"}}\n{{"text": "{name}2"}}\n'.encode(),
}


@pytest.mark.parametrize("suffix", FILES)
def test_a_file_that_was_moved_is_not_run_again(tmp_path, run_here, suffix):
    job = {"append": True, "prompt": "What?" if suffix == "png" else "{text}"}
    for folder in ("day=1", "day=1/done", "day=2"):
        (tmp_path / "in" / folder).mkdir()
    for name in "ab":
        (tmp_path / f"in/day=1/{name}.{suffix}").write_bytes(FILES[suffix](name))
    rows = run_here(**job).rows
    (tmp_path / f"in/day=1/a.{suffix}").rename(tmp_path / f"in/day=1/done/z.{suffix}")
    (tmp_path / f"in/day=1/b.{suffix}").rename(tmp_path / f"in/day=2/b.{suffix}")
    (tmp_path / f"in/day=1/c.{suffix}").write_bytes(FILES[suffix]("c"))
    assert run_here(**job).rows == rows * 3 // 2
    assert len(run_here.engines.requests) == rows // 2
    assert run_here(**job | {"append": False}).resumed_rows == rows * 3 // 2


def test_a_file_with_only_the_size_and_the_end_of_a_vanished_one_is_new(tmp_path, run_here):
    ending = json.dumps({"text": "x" * 70_000}) + "\n"
    (tmp_path / "in/a.jsonl").write_text('{"text": "one"}\n' + ending)
    run_here(append=True)
    (tmp_path / "in/a.jsonl").unlink()
    (tmp_path / "in/b.jsonl").write_text('{"text": "two"}\n' + ending)
    assert run_here(append=True).rows == 4


@pytest.mark.parametrize("has_idle_night", [False, True])
def test_an_append_of_compacted_files_is_refused_with_the_reuse_command(tmp_path, run_here, has_idle_night):
    for stem in "ab":
        add(tmp_path, stem, 4)
        run_here(append=True)
    texts = [*output(tmp_path)["text"].to_pylist(), "new"]
    random.Random(0).shuffle(texts)
    for file in (tmp_path / "in").iterdir():
        file.unlink()
    if has_idle_night:
        run_here(append=True)
    pq.write_table(pa.table({"text": texts}), tmp_path / "in/all.parquet")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"repeat the rows of a\.parquet.*--reuse \S+/out"):
        run_here(append=True)
    assert contents(tmp_path) == before
    pq.write_table(pa.table({"text": ["a0", "b1", "new"]}), tmp_path / "in/all.parquet")
    assert run_here(append=True).rows == 11


@pytest.mark.parametrize(
    ("empty", "filled"),
    [
        (None, "text"),
        (None, {"a": [1]}),
        ([], ["x"]),
        ([], [{"a": 1}]),
        ({"a": None, "b": []}, {"a": 1.5, "b": [True]}),
    ],
)
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_field_that_was_always_null_gets_a_value(tmp_path, run_here, monkeypatch, empty, filled, is_interrupted):
    (tmp_path / "in/a.jsonl").write_text((json.dumps({"text": "a", "more": empty}) + "\n") * 4)
    run_here(append=True)
    (tmp_path / "in/b.jsonl").write_text(json.dumps({"text": "b", "more": filled}) + "\n")
    if is_interrupted:
        commit = OutputFolder.commit
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(OutputFolder, "commit", lambda *given: 1 / 0 if "000001" in given[1] else commit(*given))
            run_here(append=True)
    run_here(append=True)
    assert len({pq.read_schema(part) for part in shard_files(tmp_path)}) == 1
    expected, parts = [empty] * 4 + [filled], str(tmp_path / "out/*.parquet")
    assert pl.read_parquet(parts)["more"].to_list() == output(tmp_path)["more"].to_pylist() == expected
    assert [value for (value,) in duckdb.read_parquet(parts).select("more").fetchall()] == expected
    assert len(pd.read_parquet(tmp_path / "out")) == run_here().resumed_rows == 5


def test_a_column_that_pandas_stored_as_floats_for_lack_of_a_value_takes_text(tmp_path, run_here):
    pd.DataFrame({"text": ["a"], "note": [float("nan")]}).to_parquet(tmp_path / "in/a.parquet")
    run_here()
    pd.DataFrame({"text": ["b"], "note": ["late"]}).to_parquet(tmp_path / "in/b.parquet")
    run_here(append=True)
    assert pd.read_parquet(tmp_path / "out")["note"].fillna("none").tolist() == ["none", "late"]
    assert run_here().resumed_rows == 2


def test_a_resume_runs_the_rows_of_a_file_with_a_changed_byte_again(tmp_path, run_here):
    add(tmp_path, "a", 4)
    run_here()
    whole, part = output(tmp_path), shard_files(tmp_path)[0]
    part.write_bytes(part.read_bytes().replace(b"a1", b"z1", 1))
    assert run_here().resumed_rows == 1
    assert output(tmp_path) == whole
