"""Quoted dates and numbers through `compile_constraint`: spellings, locales, bounds, unions and spans."""

import datetime
import json
from decimal import Decimal
from random import Random
from typing import Annotated, Literal

import pytest
from babel.dates import format_date
from babel.numbers import format_decimal
from pydantic import BaseModel, Field, create_model, model_validator

from rayform import ConstraintError, InputError, Quote, Quoted, StructuredOutputsParams, compile_constraint
from rayform.actors.grammar.answers import with_values
from tests.actors.grammar.quotes.test_properties import follow_one_answer
from tests.actors.grammar.support import MANY, answers, build, dumps, sentencepiece, smollm, vocabulary_of

DATE = {"type": "string", "format": "date", "x-quote": True}
NUMBER = {"type": "number", "x-quote": True}
INTEGER = {"type": "integer", "x-quote": True}
LOCALES = [
    *["en_US", "en_GB", "en_IN", "en_ZA", "de", "de_AT", "fr", "fr_CA", "es", "pt_BR", "it", "nl", "sv", "fi", "pl"],
    *["cs", "hu", "lt", "ru", "uk", "bg", "el", "tr", "ar_EG", "he", "fa", "hi", "bn", "th", "vi", "ja", "ko", "zh"],
]


class Receipt(BaseModel):
    shop: Quote
    day: Quoted[datetime.date]
    total: Quoted[Decimal]


def compiled(schema, source, locale=None):
    return compile_constraint(StructuredOutputsParams(json=schema, source=source, locale=locale), smollm())


def holding(kind):
    return create_model("Row", x=(kind, ...))


def quotable(schema, source, locale=None):
    """Try every run of the source. Return the value of each that masks allow, or "?" if it has two."""
    constraint, found = compiled({"anyOf": [schema, {"type": "null"}]}, source, locale), {}
    for run in {source[start:end] for end in range(len(source) + 1) for start in range(end)}:
        error = constraint.error(text := dumps(run))
        if error is None or "set locale" in error:
            assert constraint.accepts(text)
            found[run] = "?" if error else constraint.parse(text)
    assert {json.loads(text) for text in answers(constraint, Random(0), 5, vocabulary_of(smollm()))} <= {*found, None}
    return found


def test_a_class_has_the_documented_schema():
    untitled = [{**each, "title": None} for each in Receipt.model_json_schema()["properties"].values()]
    assert untitled[1:] == [DATE | {"title": None}, NUMBER | {"title": None}]


def test_an_answer_has_the_spelling_and_parsed_has_the_value():
    source = "Café Nord\n3 März 2031\nSumme 1.480,00 EUR"
    constraint = compiled(Receipt, source, "de")
    text = dumps({"shop": "Café Nord", "day": "3 März 2031", "total": "1.480,00"})
    assert constraint.accepts(text) and constraint.validates(text) and constraint.unenforced == []
    assert constraint.parse(text) == {"shop": "Café Nord", "day": "2031-03-03", "total": 1480.0}
    assert [source[span.start : span.end] for span in constraint.spans(text)] == list(json.loads(text).values())
    for change, reason in [
        ({"day": "2031-03-03"}, "x-quote fails at #/day: '2031-03-03' is not a date as the source spells it"),
        ({"total": "480,00"}, "x-quote fails at #/total: '480,00' is not a number as the source spells it"),
        ({"total": 1480.0}, "x-quote fails at #/total: 1480.0 must be a string that is copied from the source"),
        ({"shop": "2031-03-03"}, "x-quote fails at #/shop: '2031-03-03' is not in the source"),
    ]:
        wrong = dumps(json.loads(text) | change)
        assert not constraint.accepts(wrong) and constraint.error(wrong) == reason
    assert constraint.error('{"day": "3 März 2031", "total": "3"}').startswith("required fails at #")


@pytest.mark.parametrize(
    ("source", "locale", "expected"),
    [
        ("1,480.00; 34,73; 1.480,5", None, {"1,480.00": 1480, "34,73": 34.73, "1.480,5": 1480.5}),
        ("1,480.00; 34,73", "de", {"1,480.00": 1480, "34,73": 34.73}),
        ("1.480; 2,000; 0.480", None, {"1.480": "?", "2,000": "?", "0.480": 0.48}),
        ("1.480; 2,000", "de", {"1.480": 1480, "2,000": 2}),
        ("1.480; 2,000", "en-GB", {"1.480": 1.48, "2,000": 2000}),
        ("1 480,00; 1'480.5; 1,48,000", None, {"1 480,00": 1480, "1'480.5": 1480.5, "1,48,000": 148000}),
        ("Nut 2 480.00", "fr", {"2 480.00": 2480}),
        ("Nut 2 480.00", "en", {"2 480.00": 2480, "2": 2, "480.00": 480}),
        ("-7.3 −2 -$5 4.00- € -9,32", None, {"-7.3": -7.3, "−2": -2, "-$5": -5, "4.00-": -4, "-9,32": -9.32}),
        ("PO-11, 10-20, 5%-6%", None, {"11": 11, "10": 10, "20": 20, "5": 5, "6": 6}),
        ("Loss (25)\n($4.50) (1,5 €) (7 kg)", None, {"(25)": -25, "($4.50)": -4.5, "(1,5 €)": -1.5, "7": 7}),
        ("a refund of (4.50) is due", None, {"(4.50)": -4.5}),
        ("thirty (30) days", None, {"30": 30, "(30)": -30}),
        ("Rule 5(1), No: (95874)", None, {"5": 5, "1": 1, "(1)": -1, "95874": 95874, "(95874)": -95874}),
        ("ten dollars ($10).", None, {"10": 10, "($10)": -10}),
        ("250mg EUR90 45m² RM .65 No.7", None, {"250": 250, "90": 90, "45": 45, ".65": 0.65, "7": 7}),
        ("1,2,3; v4.5.6; 7½; 1.5e-3", None, {"1": 1, "2": 2, "3": 3, "1.5e-3": 0.0015}),
        ("$1.2 Million, 5M", None, {"1.2 Million": 1_200_000, "5": 5}),
        ("2 millionaires, -3\nbillion", None, {"2": 2, "-3\nbillion": -3e9}),
        ("1,5 Mio. €; 2 Billionen", "de", {"1,5 Mio": 1_500_000, "2": 2, "2 Billionen": 2e12}),
        ("1 Billion", "de", {"1": 1, "1 Billion": 1e12}),
        ("3 mil millones", "es", {"3 mil millones": 3e9}),
        ("$1.2M £5K €3bn $7m2 8m $9 B", None, {"1.2M": 1.2e6, "5K": 5000, "3bn": 3e9, "7": 7, "2": 2, "8": 8, "9": 9}),
        ("Nut 2 150.00; 1 480", None, {"2 150.00": 2150, "2": 2, "150.00": 150, "1 480": 1480}),
        ("Rs 25 lakh", "en_IN", {"25 lakh": 2_500_000}),
        ("約120万円", "ja", {"120万": 1_200_000}),
        (
            "750조, 5 만기일, 1억 5000만원",
            "ko",
            {"750": 750, "750조": 7.5e14, "5": 5, "5 만": 5e4, "1억 5000만": 1.5e8},
        ),
        ("3万5000円 2万 7個", "ja", {"3万5000": 35000, "2万": 20000, "7": 7}),
        ("1,29\nBio Eier, 2\tMillion", "de", {"1,29": 1.29, "2": 2}),
        ("1 Thousand Island, 7 thousand", None, {"1": 1, "1 Thousand": 1000, "7 thousand": 7000}),
        ("١٬٢٣٤٫٥ 温度-5度", None, {"١٬٢٣٤٫٥": 1234.5, "-5": -5}),
    ],
)
def test_the_numbers_of_a_source(source, locale, expected):
    assert quotable(NUMBER, source, locale) == expected


@pytest.mark.parametrize(
    ("source", "locale", "expected"),
    [
        ("25/05/2031 03/04/2031", None, {"25/05/2031": "2031-05-25", "03/04/2031": "?"}),
        ("25/05/2031 03/04/2031", "en_US", {"25/05/2031": "2031-05-25", "03/04/2031": "2031-03-04"}),
        ("05/25/2031 03/04/2031", "en_GB", {"05/25/2031": "2031-05-25", "03/04/2031": "2031-04-03"}),
        ("3/4/2031 31/05/04", "sv", {"3/4/2031": "2031-04-03", "31/05/04": "2031-05-04"}),
        ("03/03/2031 23/12/17", None, {"03/03/2031": "2031-03-03", "23/12/17": "?"}),
        ("01.05.68-31.05.69", "de", {"01.05.68": "2068-05-01", "31.05.69": "1969-05-31"}),
        ("2031-03-04T10:00 20310305", "de", {"2031-03-04": "2031-03-04", "20310305": "2031-03-05"}),
        ("5,22/12/2017,45.00", None, {"22/12/2017": "2017-12-22"}),
        ("31/02/2031 03-10-20-55 1.2.10.4", None, {}),
        ("MI11/3-21 - 12/480; 12 - 10/1000", None, {}),
        ("29-03/2018 or 22 / 12 / 2017", None, {"29-03/2018": "2018-03-29", "22 / 12 / 2017": "2017-12-22"}),
        ("Page 1 March 13, 2031", None, {"March 13, 2031": "2031-03-13"}),
        ("the 6th\nday of May , 2031", None, {"6th\nday of May , 2031": "2031-05-06"}),
        ("02/JAN/2017 Sept. 3 '18", "de", {"02/JAN/2017": "2017-01-02", "Sept. 3 '18": "2018-09-03"}),
        ("24 MAR 18 09:12; Mar 3 12:30", None, {"24 MAR 18": "2018-03-24"}),
        ("Omar 3, 2031; 3 März 2031", None, {}),
        ("1er AOUT 2031", "fr", {"1er AOUT 2031": "2031-08-01"}),
        ("3 Ma\u0308rz 2031", "de", {"3 Ma\u0308rz 2031": "2031-03-03"}),
        ("2031\u201103\u201104; 25\u22125\u22122031", None, {"2031‑03‑04": "2031-03-04", "25−5−2031": "2031-05-25"}),
        ("25–05–2031 03–10–20–55", None, {"25–05–2031": "2031-05-25"}),
        ("2031-03-04–2031-03-05", None, {"2031-03-04": "2031-03-04", "2031-03-05": "2031-03-05"}),
        ("March 5-12, 2031; Mar-05-12", None, {"Mar-05-12": "2012-03-05"}),
        ("5 fév. 2031, 5 jui 2031", "fr", {"5 fév. 2031": "2031-02-05"}),
        ("5 de marzo del 2031", "es_MX", {"5 de marzo del 2031": "2031-03-05"}),
        ("29/02/2567 05/03/2031", "th", {"29/02/2567": "2024-02-29", "05/03/2031": "2031-03-05"}),
        ("平成30年5月25日、令和5年3月1日", "ja", {"平成30年5月25日": "2018-05-25", "令和5年3月1日": "2023-03-01"}),
        ("1403/01/05", "fa", {}),
        ("于2031年12月25日签", "zh", {"2031年12月25日": "2031-12-25"}),
    ],
)
def test_the_dates_of_a_source(source, locale, expected):
    assert quotable(DATE, source, locale) == expected


@pytest.mark.parametrize("locale", LOCALES)
def test_what_cldr_formats_is_quoted_back_to_its_value(locale):
    rng = Random(locale)
    schema = {"type": "array", "prefixItems": [DATE, NUMBER], "items": False, "minItems": 1}
    with_locale, without = (build(json=schema, locale=name) for name in (locale, None))
    for case in range(12):
        day = datetime.date(1969, 1, 1) + datetime.timedelta(rng.randrange(36_500))
        amount = Decimal(rng.randint(-(limit := 10 ** rng.randint(1, 12)), limit)).scaleb(-rng.randint(0, 4))
        digits = "default" if case % 2 else "latn"
        written = [
            format_date(day, ("short", "medium", "long", "full")[case % 4], locale),
            format_decimal(amount, locale=locale, decimal_quantization=False, numbering_system=digits),
        ]
        source, text, value = "No. 7: {} | {} net".format(*written), dumps(written), [str(day), float(amount)]
        constraint = with_locale.with_source(source)
        assert constraint.accepts(text) and constraint.error(text) is None, source
        assert constraint.parse(text) == value
        assert [source[span.start : span.end] for span in constraint.spans(text)] == written
        if (unsettled := without.with_source(source)).validates(text):
            assert unsettled.parse(text) == value


def test_a_spelling_with_two_readings_is_never_valid_without_locale():
    rng = Random(0)
    schemas = [{"anyOf": [DATE, INTEGER | {"minimum": 1}, {"type": "string"}]}, {"anyOf": [NUMBER, DATE]}]
    constraints = [build(json=schema) for schema in schemas]
    for _ in range(50):
        day, month = rng.sample(range(1, 13), 2)
        date = rng.choice("/.-").join([f"{day:02}", str(month), rng.choice(["2031", "98"])])
        for spelling in date, f"{rng.randint(1, 999)}{rng.choice('.,')}{rng.randrange(1000):03}":
            for constraint in (each.with_source(f"on {spelling} only") for each in constraints):
                assert constraint.accepts(dumps(spelling)) and "set locale" in constraint.error(dumps(spelling))


@pytest.mark.parametrize(
    ("kind", "allowed"),
    [
        (Quoted[int], ["7", "12.00", "-3", "1,480"]),
        (Annotated[Quoted[int], Field(gt=7, le=1480)], ["12.00", "1,480"]),
        (Annotated[Quoted[float] | None, Field(ge=0.1, lt=12)], ["7", "0.10", "2.345"]),
        (Annotated[Quoted[float], Field(multiple_of=0.1, gt=0, lt=10)], ["7", "0.10"]),
        (Annotated[Quoted[Decimal], Field(decimal_places=2, max_digits=4, ge=0)], ["7", "12.00", "0.10"]),
        (Annotated[Quoted[Decimal] | None, Field(decimal_places=0, le=7)], ["7", "-3"]),
        (Annotated[Quoted[Decimal | None], Field(decimal_places=0, le=7)], ["7", "-3"]),
        (Quoted[Literal[7, 12]], ["7", "12.00"]),
        (Annotated[Quoted[datetime.date], Field(gt=datetime.date(2031, 4, 3))], ["4/4/2031"]),
        (Annotated[Quoted[datetime.date] | None, Field(le=datetime.date(2031, 4, 3))], ["3/4/2031"]),
    ],
)
def test_bounds_apply_to_the_value(kind, allowed):
    spellings = ["7", "12.00", "-3", "1,480", "0.10", "2.345", "3/4/2031", "4/4/2031"]
    constraint = compiled(holding(kind), "; ".join(spellings), "en_GB")
    for spelling in spellings:
        text = dumps({"x": spelling})
        assert constraint.accepts(text) == constraint.validates(text) == (spelling in allowed), spelling


def test_keywords_of_other_subschemas_see_the_value():
    schema = {
        "type": "object",
        "properties": {"sum": {"anyOf": [{"type": "number"}, {"type": "null"}], "x-quote": True}, "why": {}},
        "if": {"properties": {"sum": {"minimum": 100}}},
        "then": {"required": ["why"]},
    }
    constraint = compiled(schema, "99,5 and 1.200,00")
    for value, is_valid in [({"sum": "99,5"}, True), ({"sum": "1.200,00"}, False), ({"sum": 99.5}, False)]:
        assert constraint.accepts(dumps(value)) == constraint.validates(dumps(value)) == is_valid
    assert constraint.parse('{"sum": "1.200,00", "why": "99,5"}') == {"sum": 1200, "why": "99,5"}
    unique = compiled({"type": "array", "items": NUMBER, "uniqueItems": True}, "5 and 5.00")
    assert "uniqueItems" in unique.error('["5", "5.00"]')


def test_a_union_reads_each_value_by_its_own_branch():
    class Paid(BaseModel):
        kind: Literal["paid"]
        what: Quoted[int]

    class Said(BaseModel):
        kind: Literal["said"]
        what: str

    source = "12 on 5 May 2031"
    constraint = compiled(holding(list[Said | Paid | Quote | Quoted[datetime.date] | None]), source)
    text = dumps({"x": [{"kind": "said", "what": "12"}, {"kind": "paid", "what": "12"}, "5 May 2031", "May", None]})
    assert constraint.accepts(text) and constraint.validates(text)
    said, paid, *others = constraint.parse(text)["x"]
    assert (said["what"], paid["what"], others) == ("12", 12, ["2031-05-05", "May", None])
    assert [span.path for span in constraint.spans(text)] == ["/x/1/what", "/x/2", "/x/3"]


def test_a_class_validates_the_values():
    class Stay(BaseModel, strict=True):
        start: Quoted[datetime.date]
        end: Quoted[datetime.date]

        @model_validator(mode="after")
        def ends_later(self):
            assert self.start < self.end, "it ends too soon"
            return self

    constraint = compiled(Stay, "30 May 2031 to 2 June 2031")
    assert constraint.validates('{"start": "30 May 2031", "end": "2 June 2031"}')
    assert "it ends too soon" in constraint.error('{"start": "2 June 2031", "end": "30 May 2031"}')


def test_no_digit_is_lost_on_the_way_to_a_column():
    text = '["12.345.678.901.234.567,89", "1.480", "(7)", "1,1 Mio"]'
    constraint = compiled({"type": "array", "items": NUMBER}, "12.345.678.901.234.567,89; 1.480; (7); 1,1 Mio", "de")
    assert with_values(text, constraint.parse(text)) == "[12345678901234567.89, 1480, -7, 1100000.0]"


@pytest.mark.parametrize("tokenizer", [sentencepiece, smollm])
def test_each_mask_holds_exactly_the_tokens_that_lead_to_an_answer(tokenizer):
    rng, vocabulary = Random(0), vocabulary_of(tokenizer())
    items = {"anyOf": [DATE, NUMBER | {"maximum": 30}, {"enum": ["1 M", 1]}]}
    schema = {"type": "array", "items": items, "minItems": 2, "maxItems": 2}
    spellings = ["1", "12", "12,5", "−4", "1 Mai\n2031", "1 M", 1]
    for uses in (1, MANY):
        options = {"source": "12; 12,5; 125; −4; 1 Mai\n2031", "locale": "de", "finish_within_max_tokens": True}
        constraint = build(vocabulary, uses, json=schema, **options)
        for _ in range(10):
            follow_one_answer(
                constraint, vocabulary, {dumps([a, b]).encode() for a in spellings for b in spellings}, rng
            )


def test_errors():
    with pytest.raises(ConstraintError, match="cannot supply the quote required at #/properties/day; without locale"):
        compiled(Receipt, "Café Nord, 3 März 2031")
    with pytest.raises(ConstraintError, match="with locale 'fr', only its own and English names of months"):
        compiled(Receipt, "Café Nord, 3 März 2031", "fr")
    with pytest.raises(ConstraintError, match="locale must be a CLDR name such as 'en_GB'"):
        compiled(Receipt, "", "British")
    with pytest.raises(ConstraintError, match=r"locale .* cannot go with choice"):
        StructuredOutputsParams(choice=["a"], locale="de")
    with pytest.raises(ConstraintError, match="malformed at #"):
        compiled(DATE | {"formatMinimum": "May"}, "")
    with pytest.raises(InputError, match="and not a datetime"):
        compiled(holding(Quoted[datetime.datetime]), "")
