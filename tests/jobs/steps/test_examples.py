import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

import rayform
from rayform.jobs.cli.job_file import read_job
from tests.jobs.steps.support import requests_of, task_of


class Person(pydantic.BaseModel):
    name: rayform.Quote
    age: int | None = None

    @pydantic.field_validator("age")
    @classmethod
    def is_alive(cls, age):
        assert age is None or age < 130, "too old"
        return age


class Note(pydantic.BaseModel):
    urgent: bool
    people: list[Person]


ROWS = [{"text": "007", "answer": "yes"}, {"text": 'Ça, "non" {text}', "answer": "no"}]
YES_OR_NO = {"choice": ["yes", "no"]}


def task(examples, constraint=None, **arguments):
    arguments = {"prompt": "Q: {text}", "sampling_params": {"structured_outputs": constraint}} | arguments
    return task_of({"examples": examples, **arguments})


def messages(task, row=None):
    table = pa.Table.from_pylist([row or {"text": "mine"}])
    [request] = requests_of(table, task)
    return [(message["role"], message["content"]) for message in request.prompt.messages]


def answer_of(answer, constraint, text="Zoë met Bob."):
    return messages(task([{"text": text, "answer": answer}], constraint))[1][1]


def test_descriptions_and_examples_come_before_the_row():
    labels = {"choice": {"yes": "it is so", "no": None}}
    assert messages(task(ROWS, labels, system="Judge.")) == [
        ("system", "Judge.\n\nAnswer with exactly one of these:\nyes: it is so\nno"),
        ("user", "Q: 007"),
        ("assistant", "yes"),
        ("user", 'Q: Ça, "non" {text}'),
        ("assistant", "no"),
        ("user", "Q: mine"),
    ]


FILES = {
    "e.jsonl": "\r\n".join(map(json.dumps, ROWS)),
    "e.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "e.csv": '\ufefftext;answer;note\r\n007;yes;\r\n"Ça, ""non"" {text}";no;hard\r\n;;\r\n',
    "e.yaml": '- {text: 007, answer: yes}\n- text: Ça, "non" {text}\n  answer: no\n',
}


@pytest.mark.parametrize("name", [*FILES, "e.parquet", "frame"])
def test_every_kind_of_file_gives_the_same_examples(tmp_path, name):
    pq.write_table(pa.Table.from_pylist(ROWS).append_column("scan", [[b"\xff", None]]), tmp_path / "e.parquet")
    if name in FILES:
        (tmp_path / name).write_bytes(FILES[name].encode())
    assert task(pd.DataFrame(ROWS) if name == "frame" else tmp_path / name, YES_OR_NO).examples == ROWS


def test_a_frame_may_hold_any_objects():
    columns = {"text": ["Zoë met Bob."] * 2, "unused": [1, "a"], "answer": [Person(name="Zoë"), {"name": "Bob"}]}
    for frame in (pd.DataFrame(columns), pl.DataFrame([pl.Series(*each, pl.Object) for each in columns.items()])):
        answers = [json.loads(example["answer"]) for example in task(frame, {"json": Person}).examples]
        assert [answer["name"] for answer in answers] == ["Zoë", "Bob"]


def test_a_job_file_keeps_what_was_typed(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "examples:\n- {text: 1.10, id: {n: 01}, answer: {a: no, b: true, c: [1, null], title: 5}}\n"
        "- {text: no, answer: 007}\n"
        "sampling_params: {structured_outputs: {choice: {yes: 1.10, no: , json: off, 007: 'x: y'}}}"
    )
    job = read_job(tmp_path / "job.yaml")
    assert job["examples"] == [
        {"text": "1.10", "id": {"n": "01"}, "answer": {"a": "no", "b": True, "c": [1, None], "title": 5}},
        {"text": "no", "answer": "007"},
    ]
    labels = {"yes": "1.10", "no": None, "json": "off", "007": "x: y"}
    assert job["sampling_params"]["structured_outputs"]["choice"] == labels
    (tmp_path / "job.yaml").write_text("examples: more/e.csv")
    assert read_job(tmp_path / "job.yaml")["examples"] == str(tmp_path / "more/e.csv")


@pytest.mark.parametrize(
    "answer",
    [
        {"people": [{"age": 7, "name": "Zoë"}], "urgent": True},
        '{\n "people": [{"age":7,"name":"Zo\\u00eb"}], "urgent": true}',
        Note(urgent=True, people=[Person(name="Zoë", age=7)]),
    ],
)
def test_json_is_spelt_as_the_masks_spell_it(answer):
    assert answer_of(answer, {"json": Note}) == '{"urgent": true, "people": [{"name": "Zoë", "age": 7}]}'


def test_text_is_a_string_or_json_as_the_schema_needs():
    assert answer_of("12", {"json": {"type": "integer"}}) == "12"
    assert answer_of("12", {"json": {"type": "string"}}) == '"12"'
    assert answer_of("[sic", {"json": {"type": "string"}}) == '"[sic"'
    assert answer_of(12, {"regex": r"\d+"}) == "12"
    assert answer_of("é😀", {"grammar": 'root ::= "é" [^a]'}) == "é😀"
    assert answer_of("anything", None) == "anything"


def test_the_nulls_that_parquet_adds_to_a_struct_are_no_keys(tmp_path):
    rows = [{"text": "x", "answer": {"a": 1}}, {"text": "y", "answer": {"b": 2}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "e.parquet")
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    examples = task(tmp_path / "e.parquet", {"json": schema}).examples
    assert [row["answer"] for row in examples] == [
        '{"a": 1}',
        '{"b": 2}',
    ]


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_examples_reach_into_structs_and_survive_submission(kind):
    rows = [{"mail": {"body": "Bob is 7", "id": 1}, "answer": {"name": "Bob"}}]
    first = task(kind(rows), {"json": Person}, prompt="{mail.id}: {mail.body}", source_column="mail.body")
    again = task_of(json.loads(json.dumps(first.as_data())))
    expected = [("user", "1: Bob is 7"), ("assistant", '{"name": "Bob"}'), ("user", "2: Hi")]
    assert messages(first, row := {"mail": {"body": "Hi", "id": 2}}) == messages(again, row) == expected


@pytest.mark.parametrize(
    ("answer", "constraint", "message"),
    [
        ("Yes", YES_OR_NO, "example 1: its answer 'Yes' is not a choice; did you mean 'yes'"),
        (None, YES_OR_NO, "example 1: column 'answer' is null"),
        ("12a", {"regex": r"\d+"}, "departs from the regex after '12'"),
        ("a", {"grammar": 'start: "a" "b"'}, "ends before the grammar is complete"),
        ({"name": "Ann"}, {"json": Person}, "'Ann' is not in the source"),
        ({"name": "Bob", "age": 200}, {"json": Person}, "too old"),
        ('{"name": "Bob",}', {"json": Person}, "not valid JSON"),
        ({"name": "Bob", "age": float("nan")}, {"json": Person}, "not valid"),
        ("\ud800", None, "example 1: .*surrogate"),
    ],
)
def test_an_answer_that_breaks_the_constraint_is_refused(answer, constraint, message):
    with pytest.raises(ValueError, match=message):
        answer_of(answer, constraint)


@pytest.mark.parametrize(
    ("examples", "arguments", "message"),
    [
        ([*ROWS, {"txt": "a", "answer": "b"}], {}, "'text', which example 3 lacks; did you mean 'txt'"),
        ([{"text": "a", "Answer": "b"}], {}, "example 1 has no 'answer'; did you mean 'Answer'"),
        (["a"], {}, "example 1 must be a row"),
        (ROWS[0], {}, "examples must be a list"),
        ("nowhere.jsonl", {}, "cannot read the examples: found no"),
        (ROWS * 1001, {}, "the limit is 2,000"),
        (ROWS, {"prompt": "{text} {answer}"}, "rename that column"),
        (ROWS, {"prompt": None, "messages_column": "text"}, "examples go with prompt"),
        (ROWS, {"image_columns": ["text"]}, "examples are text"),
    ],
)
def test_a_mistake_is_explained(examples, arguments, message):
    with pytest.raises(ValueError, match=message):
        messages(task(examples, **arguments))


def test_a_row_that_its_reader_refuses_is_no_example(tmp_path):
    (tmp_path / "e.csv").write_text("text,answer\na,yes\nb,no\nc,no\nwell, then,yes\n")
    with pytest.raises(ValueError, match=r"example 4: |line 5"):
        task(tmp_path / "e.csv")
