import datetime
import io
import json
import random
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from rayform.jobs.steps.parsed_schema import parsed_type
from rayform.jobs.steps.parsed_types import JsonText, Misfit

INTEGER, NUMBER, STRING = {"type": "integer"}, {"type": "number"}, {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties}


def stored(schema, text, **options):
    """The answer as a reader of the Parquet file gets it."""
    kind = parsed_type(schema, **options)
    buffer = io.BytesIO()
    pq.write_table(pa.table({"parsed": pa.array([kind.from_text(text)], kind.arrow)}), buffer)
    column = pq.read_table(buffer)["parsed"]
    assert column.type == kind.arrow
    return column.to_pylist(maps_as_pydicts="strict")[0]


@pytest.mark.parametrize(
    ("schema", "arrow"),
    [
        ({"type": ["integer", "null"]}, pa.int64()),
        ({"anyOf": [INTEGER, NUMBER]}, pa.float64()),
        ({"allOf": [NUMBER, INTEGER]}, pa.int64()),
        ({"enum": [1, 2.0, None]}, pa.int64()),
        ({"enum": [1, 2.5]}, pa.float64()),
        ({"const": True}, pa.bool_()),
        ({"type": "integer", "maximum": 2**64}, pa.decimal128(38, 0)),
        ({"type": "integer", "exclusiveMaximum": 2**63}, pa.int64()),
        ({"type": "string", "format": "date"}, pa.date32()),
        ({"type": "string", "format": "date-time"}, pa.string()),
        ({"type": "array", "items": STRING}, pa.list_(pa.string())),
        ({"type": "array", "prefixItems": [INTEGER, NUMBER], "maxItems": 2}, pa.list_(pa.float64())),
        ({"type": "object", "additionalProperties": INTEGER}, pa.map_(pa.string(), pa.int64())),
        (record(b=INTEGER, a=STRING), pa.struct({"b": pa.int64(), "a": pa.string()})),
        ({"allOf": [record(a=INTEGER), record(b=NUMBER)]}, pa.struct({"a": pa.int64(), "b": pa.float64()})),
        ({"type": "INTEGER", "nullable": True}, pa.int64()),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, pa.int64()),
        (record(a={}) | {"if": record(c={}), "then": record(b={})}, pa.struct(dict.fromkeys("acb", pa.string()))),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER}}, pa.int64()),
    ],
)
def test_the_type_follows_the_schema(schema, arrow):
    assert parsed_type(schema).arrow == arrow


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {},
        {"type": "null"},
        {"type": "object"},
        {"type": ["integer", "string"]},
        {"type": "integer", "maximum": 1e60},
        {"enum": [{"a": 1}]},
        {"$ref": "#"},
        {"$ref": "#number", "$defs": {"n": {"$anchor": "number"} | INTEGER}},
        record() | {"additionalProperties": False},
        record(a=INTEGER) | {"additionalProperties": True},
        record(a=INTEGER) | {"patternProperties": {"^x": STRING}, "additionalProperties": False},
    ],
)
def test_json_text_where_no_type_fits(schema):
    assert isinstance(parsed_type(schema), JsonText)


def test_an_object_is_a_struct_only_if_it_is_closed():
    text = '{"a": 1, "extra": 2}'
    assert stored(record(a=INTEGER), text, disable_additional_properties=False) == text
    opened = record(a=INTEGER) | {"additionalProperties": True}
    assert stored(opened, '{"a": 1}', disable_additional_properties=True) == {"a": 1}


def test_keys_named_outside_properties_are_kept():
    schema = record(a=INTEGER) | {"required": ["b"], "dependentRequired": {"a": ["c"]}}
    assert stored(schema, '{"a": 1, "b": [2], "c": "x"}') == {"a": 1, "b": "[2]", "c": '"x"'}


def test_a_pydantic_model():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        tricks: list[str]

    class Person(pydantic.BaseModel):
        born: datetime.date | None
        pet: Cat | Dog
        scores: dict[str, float]
        children: list["Person"]

    child = {"born": None, "pet": {"kind": "cat", "lives": 9}, "scores": {}, "children": []}
    answer = {"born": "1990-02-03", "pet": {"kind": "dog", "tricks": ["é"]}, "scores": {"x": 1}, "children": [child]}
    assert stored(Person.model_json_schema(), json.dumps(answer)) == {
        "born": datetime.date(1990, 2, 3),
        "pet": {"kind": "dog", "lives": None, "tricks": ["é"]},
        "scores": {"x": 1.0},
        "children": [json.dumps(child)],
    }


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, "1.0", 1),
        (INTEGER, "1e3", 1000),
        (INTEGER, "9007199254740993.0", 9007199254740993),
        (INTEGER | {"minimum": 2**64}, str(2**70), Decimal(2**70)),
        (NUMBER, "0.1", 0.1),
        (NUMBER, "6.02e23", 6.02e23),
        (NUMBER, str(2**60), float(2**60)),
        (record(a={}), '{"a": [0.12345678901234567890123, 1%s]}' % ("0" * 30), None),
        (record(a=record()), '{"a": {}}', {"a": "{}"}),
    ],
)
def test_values_keep_their_digits(schema, text, value):
    assert stored(schema, text) == (value or {"a": text[6:-1]})


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (INTEGER, str(2**63)),
        (INTEGER, "1e999999999"),
        (INTEGER, "1.00000000000000000001"),
        (NUMBER, "9007199254740993"),
        (NUMBER, "1e400"),
        (NUMBER, "1e-400"),
        (STRING, '"\\ud800"'),
        ({"type": "string", "format": "date"}, '"0000-01-01"'),
        (record(a=INTEGER), '{"a": 1, "b": 2}'),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_place(schema, text):
    with pytest.raises(Misfit, match=r"parsed\.items\[0\] cannot hold"):
        parsed_type(record(items={"type": "array", "items": schema})).from_text(f'{{"items": [{text}]}}')


def test_schemas_that_spread_or_nest_without_bound_still_get_a_type():
    for link in (
        lambda ref: record(a=ref, b=ref),
        lambda ref: {"allOf": [ref, ref]},
        lambda ref: {"anyOf": [ref, ref]},
    ):
        definitions = {str(level): link({"$ref": f"#/$defs/{level + 1}"}) for level in range(60)} | {"60": INTEGER}
        assert stored(record(x={"$ref": "#/$defs/0"}) | {"$defs": definitions}, "{}") == {"x": None}


def random_pair(generator, depth=0):
    """A schema and a value that meets it."""
    kind = generator.choice(["integer", "number", "string", "boolean"] + ["list", "struct", "map"] * (3 - depth))
    if kind == "struct":
        pairs = {f"k{index}": random_pair(generator, depth + 1) for index in range(generator.randint(1, 3))}
        schema, value = record(**{k: s for k, (s, _) in pairs.items()}), {k: v for k, (_, v) in pairs.items()}
    elif kind == "list":
        inner, item = random_pair(generator, depth + 1)
        schema, value = {"type": "array", "items": inner}, [item] * generator.randint(0, 2)
    elif kind == "map":
        inner, item = random_pair(generator, depth + 1)
        schema, value = {"type": "object", "additionalProperties": inner}, {"é": item}
    else:
        values = {"integer": generator.randint(-(2**63), 2**63 - 1), "number": generator.uniform(-1e30, 1e30)}
        schema, value = {"type": kind}, (values | {"string": "\n🙂\0", "boolean": False})[kind]
    if generator.random() < 0.3:
        return {"anyOf": [schema, {"type": "null"}]}, generator.choice([value, None])
    return schema, value


def test_random_answers_come_back_from_parquet_as_they_were():
    generator = random.Random(0)
    for _ in range(200):
        schema, value = random_pair(generator)
        assert stored(schema, json.dumps(value)) == value
