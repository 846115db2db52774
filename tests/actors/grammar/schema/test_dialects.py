"""Schemas written for other tools: their keywords are enforced, or else named in a warning."""

import copy
import json

import pytest

from rayform import StructuredOutputsParams, compile_constraint
from rayform.jobs.steps.parsed_schema import parsed_type
from tests.actors.grammar.schema.test_schemas import DRAFT_4, INTEGER, STRING, record
from tests.actors.grammar.support import MANY, build, dumps, sentencepiece

DRAFT_3, DRAFT_7 = (f"http://json-schema.org/draft-0{draft}/schema#" for draft in (3, 7))
BOOK = record("pages", pages=INTEGER)
CAT, DOG = (record(kind=STRING, **{key: INTEGER}) for key in ("lives", "tricks"))
PETS = [{"$ref": f"#/components/schemas/{name}"} for name in ("Cat", "Dog")]
COMPONENTS = {"components": {"schemas": {"Cat": CAT, "Dog": DOG, "Name": {"type": "STRING", "nullable": True}}}}

DIALECTS = {
    "nullable": (STRING | {"nullable": True, "maxLength": 1}, ["a", None], [1, "ab"]),
    "not nullable": (STRING | {"nullable": False}, ["a"], [None]),
    "nullable enum": (STRING | {"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "nullable reference": ({"allOf": PETS[:1], "nullable": True} | COMPONENTS, [{"lives": 9}, None], [1]),
    "nullable under components": ({"$ref": "#/components/schemas/Name"} | COMPONENTS, ["a", None], [1]),
    "a property named nullable": (record("nullable", nullable=INTEGER), [{"nullable": 1}], [None, {}]),
    "data that looks like a schema": ({"const": {"type": "STRING"}}, [{"type": "STRING"}], [{"type": "string"}]),
    "OpenAPI 3.0's flag beside const": (
        record(n=INTEGER | {"minimum": 1, "exclusiveMinimum": True}, c={"const": 1}),
        [{"n": 2, "c": 1}],
        [{"n": 1}, {"c": 2}],
    ),
    "draft 4's flag in draft 7": ({"$schema": DRAFT_7, "maximum": 1, "exclusiveMaximum": True}, [0], [1]),
    "discriminator with a mapping": (
        {"oneOf": PETS, "discriminator": {"propertyName": "kind", "mapping": {"c": PETS[0]["$ref"], "d": "Dog"}}}
        | COMPONENTS,
        [{"kind": "c", "lives": 9}, {"kind": "d"}],
        [{"lives": 9}, {"kind": "x"}, {"kind": "c", "lives": "many"}],
    ),
    "Gemini": (
        {"type": "ARRAY", "items": {"type": "INTEGER", "format": "enum", "enum": ["1", "2"]}, "maxItems": "1"},
        [[], [2]],
        [[1, 1], [3], ["1"]],
    ),
    "Gemini's SDK": (
        {"any_of": [{"ref": "#/defs/s"}, {"type": "NULL"}], "defs": {"s": {"type": "STRING", "min_length": 2}}},
        ["ab", None],
        ["a", 1],
    ),
    "draft 3's required": (
        {"$schema": DRAFT_3, "required": True, "type": "object"}
        | {"properties": {"a": {"type": "any", "required": True}, "b": INTEGER | {"required": False}}},
        [{"a": []}, {"a": 1, "b": 2}],
        [{}, {"b": 2}],
    ),
    "divisibleBy": (INTEGER | {"divisibleBy": 3}, [6], [7]),
    "disallow": ({"disallow": ["string", {"type": "integer", "minimum": 5}]}, [4, None], ["a", 5]),
    "extends": (record(a=INTEGER) | {"extends": BOOK}, [{"a": 1, "pages": 2}], [{"a": 1}]),
    "schemas as types": ({"type": ["null", STRING | {"maxLength": 1}]}, [None, "a"], ["ab", 1]),
    "one dependency": (record(a={}, b={}) | {"dependencies": {"a": "b"}}, [{"a": 1, "b": 1}], [{"a": 1}]),
    "draft 3's formats": (STRING | {"format": "ip-address"}, ["10.0.0.1"], ["here"]),
    "Pydantic's bounds": (INTEGER | {"ge": 1, "lt": 3}, [1, 2], [0, 3]),
    "numbers as keys": (
        {"type": "object", "propertyNames": INTEGER | {"enum": [1, 5]}},
        [{"5": 0, "1": 0}],
        [{"3": 0}, {"many": 0}],
    ),
}


def warnings_of(schema, caplog):
    compile_constraint(StructuredOutputsParams(json=schema), sentencepiece())
    return caplog.messages


@pytest.mark.parametrize(("schema", "good", "bad"), DIALECTS.values(), ids=DIALECTS)
def test_a_dialect_is_enforced_without_a_warning(schema, good, bad, caplog):
    written = copy.deepcopy(schema)
    constraint = compile_constraint(StructuredOutputsParams(json=schema), sentencepiece())
    for value in good:
        assert constraint.accepts(dumps(value)) and constraint.validates(dumps(value)), value
    for value in bad:
        assert not constraint.accepts(dumps(value)) and not constraint.validates(dumps(value)), value
    assert (caplog.messages, constraint.unenforced, schema) == ([], [], written)


def test_property_ordering_orders_the_answer_and_leaves_the_column_alone():
    schema = record("a", "b", "c", a=INTEGER, b=INTEGER, c=INTEGER) | {"propertyOrdering": ["c", "unknown", "a"]}
    assert build(json=schema).accepts('{"c": 1, "a": 1, "b": 1}')
    assert not build(json=schema).accepts('{"a": 1, "b": 1, "c": 1}')
    assert parsed_type(schema).arrow.names == ["a", "b", "c"]


@pytest.mark.parametrize("uses", [1, MANY])
def test_one_of_a_few_keys_cannot_come_twice(uses):
    schema = {"type": "object", "propertyNames": {"enum": ["a", "b", "c"]}, "additionalProperties": INTEGER}
    constraint = build(uses=uses, json=schema | {"maxProperties": 2})
    assert all(map(constraint.accepts, ["{}", '{"b": 1}', '{"c": 1, "a": 2}']))
    assert not any(map(constraint.accepts, ['{"a": 1, "a": 2}', '{"a": "x"}', '{"a": 1, "b": 1, "c": 1}']))


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "book", "schema": BOOK},
        {"name": "book", "schema": BOOK, "strict": True, "description": "A book."},
        {"type": "json_schema", "json_schema": {"name": "book", "schema": BOOK}},
        {"type": "json_schema", "name": "book", "schema": BOOK},
        {"format": {"type": "json_schema", "name": "book", "schema": BOOK}},
        {"type": "function", "function": {"name": "book", "parameters": BOOK}},
        {"name": "book", "input_schema": BOOK},
        json.dumps({"response_mime_type": "application/json", "response_schema": BOOK}),
    ],
)
def test_the_schema_inside_a_wrapper_is_enforced(wrapper):
    constraint = build(json=wrapper)
    assert constraint.accepts('{"pages": 212}') and constraint.validates('{"pages": 212}')
    for text in ('"many"', "{}", '{"pages": "many"}'):
        assert not constraint.accepts(text) and not constraint.validates(text)
    assert parsed_type(constraint.params.schema()).arrow == parsed_type(BOOK).arrow


def test_a_schema_that_only_resembles_a_wrapper_is_itself():
    assert build(json=record("schema", name=STRING, schema=BOOK)).validates('{"schema": {"pages": 1}}')
    assert not build(json={"name": "n", "type": "string", "schema": BOOK}).validates('{"pages": 1}')


@pytest.mark.parametrize(
    ("schema", "parts"),
    [
        (record(n=INTEGER | {"minimun": 1}), ["'minimun' at #/properties/n constrains nothing", "mean 'minimum'?"]),
        (record(a={"maxlength": 1}, b={"maxlength": 1}), ["#/properties/a and 1 more", "mean 'maxLength'?"]),
        ({"choices": ["a"]}, ["mean 'enum'?"]),
        ({"$ref": "#/shared/s", "shared": {"s": {"requird": []}}}, ["at #/shared/s ", "mean 'required'?"]),
        ({"name": STRING}, ["'name' at # constrains nothing: it is unknown"]),
        ({"$schema": DRAFT_4, "const": 1}, ["'const'", "read as draft 4"]),
        ({"$schema": DRAFT_7, "$ref": "#/definitions/s", "minimum": 1, "definitions": {"s": {}}}, ["beside a $ref"]),
        (STRING | {"format": "datetime"}, ["mean 'date-time'?"]),
        ({"propertyNames": INTEGER}, ["'propertyNames' at # allows no key"]),
        ({"oneOf": [BOOK, STRING], "discriminator": {"propertyName": "kind"}}, ["no option has the property"]),
    ],
)
def test_a_keyword_that_constrains_nothing_is_warned_of(schema, parts, caplog):
    [warning] = warnings_of(schema, caplog)
    assert all(part in warning for part in parts), warning


def test_annotations_and_data_are_not_warned_of(caplog):
    notes = {"title": "T", "$comment": "c", "example": 1, "x-order": 2, "readOnly": True, "default": {"minimun": 1}}
    assert warnings_of(record(minimun=INTEGER | notes | {"format": "int32"}) | {"id": "book"}, caplog) == []


def test_of_many_unknown_keywords_the_likely_misspellings_are_shown(caplog):
    warnings = warnings_of({f"zz{number}": 1 for number in range(50)} | {"maximun": 1}, caplog)
    assert len(warnings) == 6 and "'maximum'" in warnings[0] and warnings[-1].startswith("46 more")
