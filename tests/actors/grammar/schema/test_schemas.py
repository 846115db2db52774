import datetime
import json
import random

import pydantic
import pytest

from rayform import StructuredOutputsParams, compile_constraint
from rayform.actors.grammar.schema.reading.formats import KNOWN_FORMATS, format_strings
from tests.actors.grammar.support import MANY, allowed, answers, build, dumps, smollm, standard, vocabulary_of

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TREE = {
    "$defs": {"n": record("v", v=INTEGER, kids={"type": "array", "items": {"$ref": "#/$defs/n"}})},
    "$ref": "#/$defs/n",
}
DYNAMIC = {
    "$id": "https://example.com/names",
    "$ref": "list",
    "$defs": {
        "name": {"$dynamicAnchor": "item", **STRING},
        "list": {"$id": "list", "items": {"$dynamicRef": "#item"}, "$defs": {"any": {"$dynamicAnchor": "item"}}},
    },
}


def tree(depth, leaf):
    return {"v": 0, "kids": [tree(depth - 1, leaf)]} if depth else leaf


EXACT = {
    "non-ASCII": (record("色", 色={"enum": ["青", "grün"]}), [{"色": "青"}, {"色": "grün"}], [{"色": "grÃ¼n"}]),
    "recursion": (TREE, [tree(30, {"v": 1})], [tree(30, {"v": "1"}), tree(30, {})]),
    "endless option": (
        record(a={"required": ["b"], "type": "object", "properties": {"b": {"$ref": "#/properties/a"}}}),
        [{}],
        [{"a": {}}],
    ),
    "dynamic reference": (DYNAMIC, [["a"]], [[1]]),
    "escaped pointer": ({"$defs": {"a/b c": STRING}, "$ref": "#/$defs/a~1b%20c"}, ["x"], [1]),
    "many optional fields": (
        record(**{f"f ({n})": {"anyOf": [STRING, {"type": "null"}]} for n in range(300)}, last=INTEGER),
        [{}, {"f (7)": None, "f (299)": "x"}, {"last": 1}],
        [{"last": None}, {"f (7)": 1}],
    ),
    "pattern and length": (
        {**STRING, "pattern": "^x[a-z]*$", "minLength": 2, "maxLength": 3},
        ["xa", "xab"],
        ["x", "xabc", "ab"],
    ),
    "length in characters": ({**STRING, "maxLength": 2}, ["🦜🦜", "\n\x01"], ["🦜🦜🦜"]),
    "empty array": ({"type": "array", "items": STRING}, [[], ["a"]], [[1]]),
    "item count": ({"type": "array", "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1, 2, 3]]),
    "overlapping oneOf": ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, [1, 2.5], [2, 1.5]),
    "oneOf required": (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf closed objects": (
        {
            "oneOf": [
                record(a=INTEGER, c=INTEGER) | {"additionalProperties": False},
                record(b=INTEGER, c=INTEGER) | {"additionalProperties": False},
            ]
        },
        [{"a": 1, "c": 1}, {"b": 1}],
        [{}, {"c": 1}],
    ),
    "not": ({"not": {"enum": ["a", 3, [1]]}}, ["b", 4, 3.5, [2], [1, 1]], ["a", 3, 3.0, [1]]),
    "if": (
        record(k=STRING) | {"if": record("k", k={"const": "n"}), "then": record("v", v=INTEGER)},
        [{"k": "n", "v": 1}, {"k": "s"}],
        [{"k": "n"}],
    ),
    "dependencies": (
        record(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}},
        [{"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "contains": ({"type": "array", "contains": STRING, "maxContains": 1}, [[1, "a", 2]], [[], [1], ["a", "b"]]),
    "unique labels": (
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
        [[], ["c", "a"]],
        [["a", "b", "a"]],
    ),
    "unevaluated": ({"allOf": [record(a=INTEGER)], "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    "draft 4": (
        {"$schema": DRAFT_4, "items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": False},
        [[2]],
        [[1], [2, 2]],
    ),
    "an old draft undeclared": ({"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "a newer format in an old draft": (
        {"$schema": DRAFT_4, "format": "uuid"},
        ["0" * 8 + "-0000" * 3 + "-" + "0" * 12],
        ["x"],
    ),
    "unknown format": ({**STRING, "format": "colour"}, ["anything"], [1]),
    "date": (
        {**STRING, "format": "date"},
        ["2024-02-29", "2000-02-29"],
        ["2023-02-29", "1900-02-29", "2024-06-31", 20240101],
    ),
    "keys named like keywords": (
        record("pattern", pattern=INTEGER, **{"$ref": STRING}),
        [{"pattern": 1, "$ref": "("}],
        [{"pattern": "a"}],
    ),
    "huge bound": ({**INTEGER, "maximum": 10**25}, [10**25], [10**25 + 1]),
    "tiny numbers": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        [1e-7, 2.5e-300, 1],
        [0, 0.0, -1e-7, 1e16],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), EXACT.values(), ids=EXACT)
def test_masks_enforce_it_exactly(schema, good, bad):
    constraint = standard(schema)
    assert constraint.unenforced == []
    for value in good:
        assert constraint.accepts(dumps(value)) and constraint.validates(dumps(value)), value
    for value in bad:
        assert not constraint.accepts(dumps(value)) and not constraint.validates(dumps(value)), value


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 2], [1, 1]),
        ({**STRING, "pattern": r"^(\w+)-\1$"}, "pattern", "ab-ab", "ab-cd"),
        ({**INTEGER, "multipleOf": 7919}, "multipleOf", 7919, 7918),
        ({**INTEGER, "not": {"multipleOf": 2}}, "not", 3, 4),
        ({**STRING, "format": "regex"}, "format", "a+", "("),
    ],
)
def test_validation_enforces_the_rest(schema, keyword, good, bad):
    constraint = build(json=record("x", x=schema))
    assert constraint.unenforced == [f"{keyword} at #/properties/x"]
    assert constraint.accepts(dumps({"x": good})) and constraint.validates(dumps({"x": good}))
    assert constraint.accepts(dumps({"x": bad}))
    assert constraint.error(dumps({"x": bad})).startswith(f"{keyword} fails at #/x: ")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"a": "cut', "Unterminated"),
        ('{"a": 1, "\\u0061": 2}', "'a' appears twice"),
        ('{"a": NaN}', "not a finite number"),
        ('{"a": -1e999}', "not a finite number"),
        ('{"a": "\\ud83e"}', "lone surrogate"),
        ('{"\ud83e": 1}', "lone surrogate"),
        ("{} {}", "Extra data"),
        ("[" * 100_000, "recursion"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_json_that_cannot_be_stored_as_written_is_not_valid(text, reason):
    constraint = build(json_object=True)
    assert reason in constraint.error(text) and "\n" not in constraint.error(text)


@pytest.mark.parametrize("name", sorted(name for name in KNOWN_FORMATS if format_strings(name)))
def test_masks_keep_to_a_format(name):
    constraint = build(json={**STRING, "format": name}, finish_within_max_tokens=True)
    for text in answers(constraint, random.Random(0), 25, budget=50, prefer=b'"@.:/-[1f'):
        assert constraint.error(text) is None


def test_every_date_is_a_day_of_the_calendar():
    for text in answers(build(json={**STRING, "format": "date"}), random.Random(0), 100, prefer=b"0293"):
        assert datetime.date.fromisoformat(json.loads(text)).isoformat() == json.loads(text)


@pytest.mark.parametrize("uses", [1, MANY])
def test_free_text_takes_every_escape_but_a_lone_surrogate(uses):
    constraint = build(uses=uses, json={**STRING, "maxLength": 1})
    assert all(map(constraint.accepts, [r'"\u00E9"', r'"\/"', r'"\ud83e\udd9c"', r'"\""', '"\x7f"']))
    assert not any(map(constraint.accepts, [r'"\ud83e"', r'"\udd9c"', r'"\x41"', '"\n"', '"""']))


@pytest.mark.parametrize("prefer", [b"1", b"9.", b"-9", b"e9"])
def test_digits_cannot_run_away(prefer):
    vocabulary = vocabulary_of()
    for schema, limit in ((INTEGER, 2**63), ({"type": "number"}, float("inf"))):
        cursor, text = build(json=schema).start(), b""
        while not cursor.must_end():
            options = [vocabulary.token_bytes[token] for token in allowed(cursor, vocabulary)]
            piece = next((bytes([byte]) for byte in prefer if bytes([byte]) in options), options[0])
            cursor.advance([vocabulary.token_of[piece]])
            text += piece
            assert len(text) < 50
        assert abs(json.loads(text)) <= limit


def test_an_integer_is_any_int64():
    constraint = build(json=INTEGER)
    assert [constraint.accepts(str(n)) for n in (-(2**63) - 1, -(2**63), 2**63 - 1, 2**63)] == [
        False,
        True,
        True,
        False,
    ]


def test_a_decimal_cannot_round_onto_an_exclusive_bound():
    constraint = build(json={"type": "number", "exclusiveMaximum": 1})
    assert constraint.accepts("0.9999999999999999") and not constraint.accepts("0.99999999999999999")


@pytest.mark.parametrize(
    ("options", "spacings"),
    [
        ({}, "dumps"),
        ({"disable_any_whitespace": True}, "dumps"),
        ({"disable_any_whitespace": False}, "dumps compact indented"),
        ({"whitespace_pattern": ""}, "compact"),
        ({"whitespace_pattern": " ?"}, "dumps compact"),
        ({"whitespace_pattern": r"\s*"}, "dumps compact indented endless"),
    ],
)
def test_whitespace(options, spacings):
    value = {"a": [1, {}]}
    texts = {
        "dumps": json.dumps(value),
        "compact": json.dumps(value, separators=(",", ":")),
        "indented": json.dumps(value, indent=2),
        "endless": json.dumps(value, indent=40),
        "not JSON": '{"a":\xa01}',
    }
    constraint = build(json_object=True, **options)
    assert [name for name, text in texts.items() if constraint.accepts(text)] == spacings.split()


@pytest.mark.parametrize(
    ("schema", "takes_more"),
    [
        (record(a=INTEGER), {None: False, True: False, False: True}),
        (record(a=INTEGER) | {"additionalProperties": INTEGER}, {None: True, True: False, False: True}),
        (record(a=INTEGER) | {"patternProperties": {"^x": {}}}, {None: True, True: False, False: True}),
        (record(a=INTEGER) | {"additionalProperties": False}, {None: False, True: False, False: False}),
        ({"type": "object"}, {None: True, True: False, False: True}),
    ],
)
def test_additional_properties(schema, takes_more):
    for option, expected in takes_more.items():
        assert build(json=schema, disable_additional_properties=option).accepts('{"a": 1, "b": 2}') == expected


def test_a_closed_object_keeps_the_keys_named_anywhere_in_order():
    schema = record("r", a=INTEGER) | {"anyOf": [record("b", b=INTEGER), record("c", c=INTEGER)]}
    constraint = build(json=schema)
    assert constraint.accepts('{"a": 1, "b": 2, "r": [], "c": 3}')
    assert not constraint.accepts('{"b": 2, "a": 1, "r": []}')
    assert not constraint.accepts('{"b": 2, "r": [], "z": 3}')


def test_other_keys_wait_for_the_required_ones():
    constraint = build(json=record("a", a=INTEGER, b=INTEGER) | {"additionalProperties": True})
    assert constraint.accepts('{"a": 1, "x": 0, "b": 2, "y": 0}')
    assert not constraint.accepts('{"x": 0, "a": 1}')
    assert not constraint.accepts('{"a": 1, "x": 0, "b": "not an integer"}')


def test_under_the_standard_only_declared_keys_have_an_order():
    constraint = standard(record("a", "r", a=INTEGER, b=INTEGER))
    assert constraint.accepts('{"x": 0, "a": 1, "y": 0, "b": 2, "r": 3}')
    assert constraint.accepts('{"r": 3, "a": 1}')
    assert not constraint.accepts('{"b": 2, "a": 1, "r": 3}')
    assert not constraint.accepts('{"x": 0, "a": 1}')


def test_a_pydantic_class_through_the_public_function():
    class Pet(pydantic.BaseModel):
        name: str
        friend: "Pet | None" = None

    constraint = compile_constraint(StructuredOutputsParams(json=Pet), smollm())
    text = '{"name": "Zoë 🦜", "friend": {"name": "<|im_end|>", "friend": null}}'
    assert constraint.accepts(text) and constraint.parse(text) == json.loads(text)
    assert constraint.error('{"name": 1}').startswith("type fails at #/name")
