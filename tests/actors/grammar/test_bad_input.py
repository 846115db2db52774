import functools

import pytest

from rayform import ConstraintError, StructuredOutputsParams
from rayform.actors.grammar.compiler import check_constraint


def needs(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def nested(depth, wrap, seed=True):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), seed)


def chain(length, link):
    return {
        "$defs": {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)} | {f"d{length}": {}},
        "$ref": "#/$defs/d0",
    }


def doubling(defines):
    return "".join(f"r{n} {defines} r{n + 1} r{n + 1}\n" for n in range(60)) + f'r60 {defines} "a"'


REFUSED = {
    "not JSON": ({"json": "{"}, "not valid JSON"),
    "not a schema": ({"json": "[1]"}, "must be an object or a boolean"),
    "Python value": ({"json": {"const": {1}}}, "not valid JSON"),
    "NaN": ({"json": '{"minimum": NaN}'}, "not valid JSON"),
    "misspelt type": ({"json": needs({"type": "text"})}, "malformed at #/properties/x/type"),
    "bad pattern": ({"json": needs({"pattern": "a("})}, "pattern at #/properties/x/pattern.*position 1"),
    "remote": ({"json": needs({"$ref": "https://example.invalid/s"})}, r"#/properties/x/\$ref is remote"),
    "file": ({"json": needs({"$ref": "file:///schema.json"})}, "is remote"),
    "dangling": ({"json": needs({"$ref": "#/$defs/y"})}, r"#/properties/x/\$ref leads to no schema"),
    "malformed behind a reference": ({"json": {"$ref": "#/a", "a": {"minItems": "few"}}}, "malformed at #/a"),
    "only itself": ({"json": {"$ref": "#"}}, "refers to itself"),
    "false": ({"json": False}, "no value can satisfy the schema at #$"),
    "empty enum": ({"json": needs({"enum": []})}, "no value can satisfy the schema at #/properties/x"),
    "deep conflict": (
        {"json": needs(needs({"type": "integer", "minimum": 0.2, "maximum": 0.8}))},
        "at #/properties/x/properties/x$",
    ),
    "pattern conflict": (
        {"json": needs({"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 3})},
        "at #/properties/x$",
    ),
    "count conflict": ({"json": {"type": "array", "minItems": 2, "maxItems": 1}}, "no value can satisfy"),
    "endless": ({"json": needs({"$ref": "#"})}, "no value can satisfy"),
    "whitespace that is not": ({"json_object": True, "whitespace_pattern": "x?"}, "whitespace_pattern must"),
    "surrogate": ({"choice": ["a", "\ud800"]}, r"choice\[1\] holds a lone surrogate"),
    "closing a grammar": ({"grammar": 'root ::= "a"', "finish_within_max_tokens": True}, "not for a grammar"),
    "too deep": ({"json": nested(101, needs)}, "nests more than 200 deep"),
    "too long": ({"regex": "a" * 2_000_001}, "over the limit of 2,000,000"),
    "shared parts": ({"json": nested(40, lambda inner: {"allOf": [inner, inner]})}, "over the limit of 2,000,000"),
    "too many choices": ({"choice": list(map(str, range(50_001)))}, "over the limit of 50,000"),
    "deep groups": ({"regex": "(" * 5_000 + ")" * 5_000}, "nest more than 60 deep"),
    "huge repeat": ({"regex": "a{0,99999999999}"}, "repeat count is over"),
    "huge answer": ({"json": {"type": "array", "minItems": 10**12}}, "shortest answer is over"),
    "doubling rules": ({"grammar": "root ::= r0\n" + doubling("::=")}, "shortest answer is over"),
    "doubling Lark rules": ({"grammar": "start: r0\n" + doubling(":")}, "shortest answer is over"),
    "huge Lark terminal": ({"grammar": "start: /a{100000000}/"}, "shortest answer is over"),
    "doubling members": (
        {"json": chain(60, lambda ref: needs(ref) | {"properties": {"x": ref, "y": ref}, "required": ["x", "y"]})},
        "shortest answer is over",
    ),
    "chain of references": ({"json": chain(3_000, lambda ref: {"minimum": 0, **ref})}, "too deeply"),
}


@pytest.mark.parametrize(("fields", "message"), REFUSED.values(), ids=REFUSED)
def test_it_is_refused_in_one_line(fields, message):
    with pytest.raises(ConstraintError, match=message) as caught:
        check_constraint(StructuredOutputsParams(**fields))
    assert "\n" not in str(caught.value)


LARGE = {
    "deep": {"json": nested(99, needs)},
    "long chain": {"json": chain(500, needs)},
    "doubling references": {"json": chain(50, lambda ref: {"type": "object", "properties": {"a": ref, "b": ref}})},
    "long tuple": {"json": {"prefixItems": [{"const": n} for n in range(1_000)]}},
    "high maximums": {"json": {"maxLength": 2**31 - 1, "maxItems": 1_000_000, "maxProperties": 100_000}},
    "long Lark chain": {
        "grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(5_000)) + 'r5000: "a"'
    },
    "many choices": {"choice": [f"label {n}" for n in range(20_000)]},
}


@pytest.mark.parametrize("fields", LARGE.values(), ids=LARGE)
def test_large_constraints_within_the_limits_compile(fields):
    assert check_constraint(StructuredOutputsParams(**fields)) == []


def test_logic_too_large_to_multiply_out_is_left_to_validation():
    schema = {"type": "object", "dependentRequired": {f"a{n}": [f"b{n}"] for n in range(30)}}
    assert check_constraint(StructuredOutputsParams(json=schema)) == ["dependentRequired at #"]
