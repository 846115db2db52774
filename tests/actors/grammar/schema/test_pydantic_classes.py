"""A Pydantic class has the last word, and masks keep to what it can parse. Pydantic itself is the reference."""

import collections
import datetime
import enum
import json
import random
import sys
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.actors.grammar.support import MANY, answers, build, dumps


class Stars(enum.IntEnum):
    ONE = 1
    FIVE = 5


class Bus(BaseModel):
    mode: Literal["bus"] = "bus"
    line: int


class Walk(BaseModel):
    mode: Literal["walk"] = "walk"
    minutes: int


class Old(BaseModel):
    version: Literal[1] = 1


class New(BaseModel):
    version: Literal[2] = 2


def holding(kind):
    return pydantic.create_model("Holder", x=(kind, ...))


def decimal(**limits):
    return Annotated[Decimal, Field(**limits)]


LEG = Annotated[Bus | Walk, Field(discriminator="mode")]
# These can be told from the schema alone.
IN_THE_SCHEMA = {
    "default tag": (LEG, [{"mode": "bus", "line": 4}], [{"line": 4}, {"minutes": 4}]),
    "optional union": (list[LEG | None], [[None, {"mode": "walk", "minutes": 4}]], [[{"line": 4}]]),
    "integer tag": (Annotated[Old | New, Field(discriminator="version")], [{"version": 2}], [{}]),
    "enum keys": (dict[Stars, int], [{"1": 2, "5": 30}, {"5": 1, "1": 1}, {}], [{"3": 1}, {"many": 1}]),
    "bounded union": (Annotated[int | float, Field(ge=1)], [1, 1.5], [0.5]),
}
TYPES = IN_THE_SCHEMA | {
    "Decimal": (Decimal, [12.5, "12.5", "-3"], ["about twelve", "", "12,50", "$12", "NaN"]),
    "bounded Decimal": (Annotated[Decimal | None, Field(ge=0)], [0, "2.50", None], ["none left", "-2", -2]),
    "money": (decimal(max_digits=5, decimal_places=2, gt=0), [999.99, "1.50"], [1000, "1000", "0.001", 0.125, "0"]),
    "digits": (decimal(max_digits=3), [123, "1.23", "0.123"], [1234, "12.34"]),
    "places": (decimal(decimal_places=18), ["12345." + "1" * 18], ["0." + "1" * 19]),
    "quarters": (decimal(multiple_of=Decimal("0.25"), le=9, ge=0), ["1.75"], ["1.8", "9.25"]),
    "integer keys": (dict[pydantic.PositiveInt, bool], [{"12": True}], [{"0": True}, {"a": True}]),
    "counted keys": (collections.OrderedDict[int, bool], [{"-1": True}], [{"a": True}]),
    "float keys": (dict[float, bool], [{"1.5": True}], [{"a": True}]),
    "Decimal keys": (dict[Decimal, bool], [{"1.5": True}], [{"a": True}]),
    "boolean keys": (dict[bool, bool], [{"true": True}], [{"maybe": True}]),
    "patterned keys": (dict[Annotated[str, Field(pattern="^a$")], bool], [{"a": True}], [{"b": True}]),
    "Fraction": (Fraction, ["1/3", 2], ["a third", "1/0"]),
    "complex": (complex, ["1+2j"], ["imaginary"]),
    "UUID4": (pydantic.UUID4, ["12345678-1234-4234-8234-123456789abc"], ["12345678-1234-1234-8234-123456789abc"]),
    "address": (pydantic.IPvAnyAddress, ["10.0.0.1", "::1"], ["here"]),
    "naive time": (pydantic.NaiveDatetime, ["2024-02-29T10:00:00"], ["2024-02-29T10:00:00Z", "noon"]),
}


@pytest.mark.parametrize(("kind", "good", "bad"), TYPES.values(), ids=TYPES)
def test_masks_allow_only_what_the_class_accepts(kind, good, bad):
    model = holding(kind)
    constraint = build(json=model, finish_within_max_tokens=True)
    for text in (dumps({"x": value}) for value in good):
        model.model_validate_json(text)
        assert constraint.accepts(text) and constraint.error(text) is None, text
    for text in (dumps({"x": value}) for value in bad):
        with pytest.raises((pydantic.ValidationError, ZeroDivisionError)):
            model.model_validate_json(text)
        assert not constraint.accepts(text) and not constraint.validates(text), text
    for text in answers(constraint, random.Random(0), 10, budget=60):
        model.model_validate_json(text)


@pytest.mark.parametrize(("kind", "good", "bad"), IN_THE_SCHEMA.values(), ids=IN_THE_SCHEMA)
def test_the_schema_of_a_class_is_read_as_pydantic_means_it(kind, good, bad):
    constraint = build(json=holding(kind).model_json_schema())
    for value in [*good, *bad]:
        text = dumps({"x": value})
        assert constraint.accepts(text) == constraint.validates(text) == (value in good), text


def test_a_table_keeps_a_decimal_to_its_bounds():
    constraint = build(uses=MANY, json=holding(decimal(ge=0)))
    assert type(constraint.start()).__name__ == "TableCursor"
    assert constraint.accepts('{"x": "2.5"}') and not constraint.accepts('{"x": "-2.5"}')


def test_a_url_keeps_to_its_schemes():
    constraint = build(json=holding(pydantic.HttpUrl))
    assert constraint.accepts('{"x": "https://example.com/a"}') and not constraint.accepts('{"x": "urn:a"}')


def test_a_spelling_that_masks_leave_out_is_still_valid():
    assert build(json=holding(Decimal)).validates('{"x": ".5"}')


def test_validators_have_the_last_word():
    class Stay(BaseModel):
        start: datetime.date
        end: Annotated[datetime.date, Field(lt=datetime.date(2030, 1, 1))]

        @pydantic.model_validator(mode="after")
        def ordered(self):
            if self.end < self.start:
                raise ValueError("it ends\nbefore it starts")
            return self

    constraint = build(json=Stay)
    good, backwards, late = (dumps({"start": "2024-01-02", "end": f"{year}-01-02"}) for year in (2025, 2023, 2031))
    assert constraint.validates(good) and constraint.parse(good) == json.loads(good)
    assert constraint.error(backwards) == "Stay rejects the answer at #: Value error, it ends before it starts"
    assert constraint.error(late).startswith("Stay rejects the answer at #/end: ")
    assert build(json=Stay.model_json_schema()).validates(backwards)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def unprintable(value):
    raise Unprintable


@pytest.mark.parametrize(
    ("validator", "reason"),
    [({}.__getitem__, "KeyError: 1"), (sys.exit, "SystemExit: 1"), (unprintable, "Unprintable")],
)
def test_whatever_a_validator_raises_is_the_error_of_that_answer(validator, reason):
    constraint = build(json=holding(Annotated[int, pydantic.AfterValidator(lambda value: validator(value))]))
    assert constraint.error('{"x": 1}') == f"Holder rejects the answer: {reason}"


def test_a_schema_that_was_edited_or_made_by_hand_is_kept():
    class Custom(BaseModel):
        x: Decimal

        @classmethod
        def model_json_schema(cls):
            return {"type": "object", "properties": {"x": {"enum": ["1", "one"]}}}

    edited = build(json=holding(Decimal)).params.json
    edited["properties"]["x"] = {"enum": ["1", "one"]}
    for constraint in (build(json=Custom), build(json=edited)):
        assert [constraint.validates(dumps({"x": value})) for value in ("1", "one", "2")] == [True, False, False]
