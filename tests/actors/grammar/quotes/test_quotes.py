"""Quotes through `compile_constraint`: declaring them, words, spans, forced tokens and errors."""

import dataclasses
import json
from random import Random
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field

from rayform import ConstraintError, Quote, StructuredOutputsParams, compile_constraint
from rayform.actors.grammar.schema.reading.paths import subschemas
from tests.actors.grammar.random_schemas import random_schema
from tests.actors.grammar.support import MANY, allowed, answers, build, dumps, gpt2, smollm, vocabulary_of

QUOTE = {"type": "string", "x-quote": True}


class Party(BaseModel):
    name: Quote = Field(max_length=12)
    parts: list["Party"] = []


class Invoice(BaseModel):
    vendor: Party
    people: list[Quote]
    po_number: Annotated[Quote, Field(pattern=r"^PO-\d+$")] | None
    note: str = ""


def compiled(schema, source, tokenizer=smollm, **options):
    return compile_constraint(StructuredOutputsParams(json=schema, source=source, **options), tokenizer())


def record(**members):
    return {"type": "object", "properties": members, "required": list(members)}


def spans(constraint, value):
    assert constraint.accepts(dumps(value)) and constraint.validates(dumps(value))
    return [(span.path, span.start, span.end) for span in constraint.spans(dumps(value))]


@pytest.mark.parametrize("tokenizer", [smollm, gpt2])
def test_a_pydantic_class_declares_quotes(tokenizer):
    constraint = compiled(Invoice, 'Acme "Tools" Ltd billed Ann and Bo on PO-17. Ann paid.', tokenizer)
    vendor = {"name": 'Acme "Tools"', "parts": [{"name": "Ltd"}]}
    good = {"vendor": vendor, "people": ["Ann", "Bo", "Ann"], "po_number": "PO-17", "note": "made up"}
    assert constraint.unenforced == []
    assert spans(constraint, good) == [
        *[("/vendor/name", 0, 12), ("/vendor/parts/0/name", 13, 16)],
        *[("/people/0", 24, 27), ("/people/1", 32, 34), ("/people/2", 45, 48), ("/po_number", 38, 43)],
    ]
    for change, reason in [
        ({"people": ["Eve"]}, "x-quote fails at #/people/0: 'Eve' is not in the source"),
        ({"people": ["An"]}, "'An' splits a word, a number or a character of the source"),
        ({"people": ["Ann "]}, "'Ann ' starts or ends with white space"),
        ({"people": [""]}, "a quote cannot be empty"),
        ({"po_number": "PO-1"}, "#/po_number"),
        ({"po_number": "Ann"}, "#/po_number"),
        ({"vendor": {"name": 'Acme "Tools" Ltd'}}, "maxLength fails at #/vendor/name"),
    ]:
        assert not constraint.accepts(dumps(good | change))
        assert reason in constraint.error(dumps(good | change))


def test_a_dataclass_declares_quotes():
    constraint = compiled(dataclasses.make_dataclass("Row", [("name", Quote)]), "Ann")
    assert constraint.accepts('{"name": "Ann"}') and not constraint.accepts('{"name": "Bo"}')


@pytest.mark.parametrize(
    ("source", "whole", "cut"),
    [
        ("don't re-use 3.14_x", ["don", "'t", "re-", "3.14", "3.14_", "x"], ["do", "us", " re", "use ", "3", "14"]),
        ("PO-1182, $3.50, -7 (2.00)", ["1182", "$3.50", "3.50", "-7", "(2.00)"], ["118", "$3", "3.5", "7", "2.00"]),
        ("1 480,00 € at Suite 5 200 Main St", ["1 480,00", "200 Main St"], ["480,00", "1"]),
        ("👩‍🔬🇫🇷🇩🇪 1️⃣", ["👩‍🔬", "🇫🇷", "🇩🇪"], ["👩", "🔬", "🇷🇩", "1"]),
        ("ＡＢＣ型 \u1109\u1165\u110b\u116e\u11af", ["ＡＢＣ", "\u1109\u1165"], ["ＡＢ", "\u1109", "\u110b\u116e"]),
        ("cafe\u0301s und Stra\u00adße", ["cafe\u0301s", "Stra\u00adße"], ["cafe", "cafe\u0301", "Stra", "ße"]),
        ("я в Москве", ["Москве", "я в"], ["Москв"]),
        ("ذهب إلى القاهرة", ["القاهرة"], ["قاهرة"]),
        ("मैं दिल्ली में", ["दिल्ली"], ["दिल्ल", "द"]),
        ("서울에서 왔다", ["서울에서", "서울"], []),
        ("我用iPhone15在北京", ["北", "用iPhone15在", "iPhone", "15"], ["Phone", "用i", "iPhone1"]),
        ("コーヒーを飲む", ["コー", "ヒ", "を飲"], []),
        ("ฉันอยู่กรุงเทพ", ["กรุง", "อยู่"], ["กร", "อยู"]),
        ("ok😀fine", ["ok", "😀", "😀fine"], ["k😀"]),
    ],
)
def test_a_quote_splits_no_word_number_or_grapheme_in_any_script(source, whole, cut):
    constraint = compiled(QUOTE, source)
    for value in whole + cut:
        assert constraint.accepts(dumps(value)) == constraint.validates(dumps(value)) == (value in whole), value


def test_validation_reads_any_escape_and_masks_write_one():
    constraint = compiled(QUOTE, "é/\nx")
    assert constraint.accepts('"é/\\nx"')
    assert constraint.validates('"\\u00e9\\/\\u000ax"') and not constraint.accepts('"\\u00e9\\/\\u000ax"')


def test_spans_count_code_points_and_skip_occurrences_inside_words():
    schema = record(**{"a/b~": QUOTE, "雨 %": QUOTE, "third": QUOTE})
    value = {"a/b~": "art", "雨 %": "art", "third": "art"}
    assert spans(compiled(schema, "😀 party art, art"), value) == [
        ("/a~1b~0", 8, 11),
        ("/雨 %", 13, 16),
        ("/third", 8, 11),
    ]


def items(*pairs):
    return [{"item": item, "count": count} for item, count in pairs]


@pytest.mark.parametrize(
    ("marked", "value"),
    [
        ("Total 1,480.00 for crates of 7.5 kg. Crates: [480]. Pallets: [5].", ["480", "5"]),
        ("PO-12, 12mg, 1/12/2031, 12:30 and [12] boxes", ["12"]),
        ("[Ann Lee] signs. Call her [Ann].", {"short": "Ann", "name": "Ann Lee"}),
        ("Bolt 5, a washer 5, a [Nut] [5]", items(("Nut", "5"))),
        ("Bolt of steel 5\n[Nut] of brass [5]\nPin 5", items(("Nut", "5"))),
        ("Bolt\n5\n[Nut]\n[5]", items(("Nut", "5"))),
        ("[5] x [Bolt], [5] x [Nut]", items(("Bolt", "5"), ("Nut", "5"))),
        ("Ann 7, Bo 9 and Bo 9, then [Ann] [9]", items(("Ann", "9"))),
    ],
)
def test_a_span_stands_alone_and_near_its_siblings(marked, value):
    """The brackets mark the expected spans."""
    schema = {
        "anyOf": [QUOTE, {"type": ["array", "object"], "items": {"$ref": "#"}, "additionalProperties": {"$ref": "#"}}]
    }
    text = source = marked.replace("[", "").replace("]", "")
    for _, start, end in sorted(spans(compiled(schema, source), value), key=lambda span: -span[1]):
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
    assert text == marked


def test_items_that_repeat_a_value_each_get_their_own_occurrence():
    constraint = compiled({"type": "array", "items": record(item=QUOTE, count=QUOTE)}, "5 x Bolt, 5 x Nut")
    assert [start for _, start, _ in spans(constraint, items(("Nut", "5"), ("Bolt", "5")))] == [14, 10, 4, 0]


def test_a_pattern_cannot_take_part_of_a_number():
    with pytest.raises(ConstraintError, match="cannot supply the quote"):
        compiled(QUOTE | {"pattern": r"^\d+\.\d\d$"}, "Total 1,480.00 EUR")


@pytest.mark.parametrize(
    ("source", "number"),
    [("Take 250mg at night.", "250"), ("We paid EUR90 for it.", "90"), ("The flat has 45m² of floor.", "45")],
)
def test_a_number_can_be_quoted_without_its_unit(source, number):
    constraint = compiled(QUOTE | {"pattern": r"^\d+$"}, source)
    assert spans(constraint, number) == [("", start := source.index(number), start + len(number))]


@pytest.mark.parametrize("pattern", [r"^\w(.*\w)?$", r"^[\w -]+$", r"^[^\W\d](.*[^\W\d])?$", r"^\w+(\W\w+)?$"])
def test_word_characters_in_a_pattern_cover_every_script(pattern):
    class Person(BaseModel):
        name: Quote | None = Field(pattern=pattern)

    names = ["Ann Lee", "Émile Roy", "Ana José", "Ольга", "王芳", "दिल्ली"]
    constraint = compiled(Person, "; ".join(names))
    for name in names:
        assert len(spans(constraint, {"name": name})) == 1
    assert not constraint.accepts('{"name": "Ольга;"}') and not constraint.validates('{"name": "Ольга;"}')


def test_only_the_branch_that_an_answer_takes_gives_spans():
    said, guessed = record(kind={"const": "said"}, text=QUOTE), record(kind={"const": "guess"}, text={"type": "string"})
    constraint = compiled({"oneOf": [said, guessed]}, "rain")
    assert spans(constraint, {"kind": "said", "text": "rain"}) == [("/text", 0, 4)]
    assert spans(constraint, {"kind": "guess", "text": "rain"}) == []
    either = compiled({"anyOf": [QUOTE, {"type": "string", "maxLength": 2}]}, "rain")
    assert [spans(either, value) for value in ("rain", "ra", "")] == [[("", 0, 4)], [], []]
    assert not either.accepts('"rai"')


def test_a_schema_without_quotes_has_no_spans():
    assert compiled({"type": "string"}, "rain").spans('"snow"') is None


@pytest.mark.parametrize("uses", [1, MANY])
def test_an_answer_cannot_write_what_stands_for_a_quote_in_the_grammar(uses):
    vocabulary = vocabulary_of(smollm())
    schema = {"type": "array", "items": {"anyOf": [QUOTE, {"enum": ["x"]}]}}
    constraint = build(vocabulary, uses, json=schema, source="a", disable_any_whitespace=False)
    assert constraint.accepts('[\n"a"\n,\n"x"\n]')
    assert not constraint.accepts('["\n0"]')
    cursor = constraint.start()
    with pytest.raises(ConstraintError, match="does not allow"):
        cursor.advance(vocabulary.spell(b'["\n'))


def test_what_the_source_leaves_no_choice_about_is_forced():
    vocabulary, clause = vocabulary_of(smollm()), 'The "tenant" pays\nthe rent, 北京.'
    constraint = compiled(record(clause=QUOTE | {"pattern": r"^The[^.]+\.$"}), f"Preamble. {clause} Signed.")
    forced = constraint.start().forced_tokens()
    assert forced == smollm().encode(dumps({"clause": clause}), add_special_tokens=False)

    cursor = compiled(QUOTE, "Take hydrochlorothiazide daily").start()
    cursor.advance(vocabulary.spell(b'"hydro'))
    forced = cursor.forced_tokens()
    assert vocabulary.join(forced) == b"chlorothiazide"
    cursor.advance(forced)
    assert {vocabulary.token_bytes[token][:1] for token in allowed(cursor, vocabulary)} == {b'"', b" "}


def test_masks_keep_out_of_parts_that_need_a_quote_which_the_source_lacks():
    date = QUOTE | {"format": "date"}
    schema = record(due={"anyOf": [record(on=date), {"type": "null"}]}, all={"type": "array", "items": date})
    schema["properties"]["optional"] = date
    assert spans(compiled(schema, "by 2024-02-29."), {"due": {"on": "2024-02-29"}, "all": []}) == [("/due/on", 3, 13)]
    cursor = compiled(schema, "by 2023-02-29.").start()
    assert vocabulary_of(smollm()).join(cursor.forced_tokens()) == b'{"due": null, "all": []}'


@pytest.mark.parametrize(
    ("schema", "source", "message"),
    [
        (record(a=record(b=QUOTE)), "", "cannot supply the quote required at #/properties/a/properties/b$"),
        (QUOTE | {"maxLength": 3}, "unbreakable", "cannot supply the quote required at #$"),
        ({"type": "array", "items": QUOTE | {"pattern": "[0-9]"}, "minItems": 1}, "none", "required at #/items$"),
        (Invoice, "", "cannot supply the quote required at #/\\$defs/Party/properties/name$"),
        (QUOTE, None, "needs a source"),
        (QUOTE, b"bytes", "source must be a string"),
        (QUOTE, "a\ud800", "lone surrogate, at position 1"),
        (QUOTE | {"maxLength": 0}, "a", "no value can satisfy the schema"),
        (QUOTE | {"x-quote": "yes"}, "a", "#/x-quote: 'yes' is not true or false"),
        ({"type": "object", "propertyNames": QUOTE}, "a", "a key cannot be a quote"),
    ],
)
def test_errors(schema, source, message):
    with pytest.raises(ConstraintError, match=message):
        compiled(schema, source)


@pytest.mark.parametrize(
    ("schema", "hint"),
    [({"type": "array", "x-quote": True}, "put it in items"), ({"type": "string", "x-qoute": True}, "'x-quote'")],
)
def test_a_misplaced_keyword_is_warned_of(schema, hint, caplog):
    compiled(schema, "a")
    assert hint in caplog.text


def test_a_character_that_the_tokenizer_cannot_spell_is_no_dead_end():
    vocabulary = vocabulary_of(smollm())
    stranger = next(chr(code) for code in range(0x40000, 0x110000, 0x40000) if not vocabulary.spell(chr(code).encode()))
    constraint = compiled(QUOTE | {"minLength": 2}, f"a{stranger}bc")
    assert set(answers(constraint, Random(0), 10, vocabulary)) == {'"bc"'}


def test_a_long_quote_closes_at_the_nearest_place():
    vocabulary = vocabulary_of(smollm())
    source = " ".join(map(str, range(20_000)))
    cursor = compiled(QUOTE | {"minLength": 2_000}, source, finish_within_max_tokens=True).start()
    cursor.advance(vocabulary.spell(b'"1000 1001 '))
    assert vocabulary.decode(cursor.closing_tokens()) == " ".join(map(str, range(1002, 1401))) + '"'


def test_random_schemas_with_quotes_write_only_valid_answers():
    """The reference is jsonschema, with each quote replaced by the list of the source's runs."""
    rng, source, checked = Random(0), 'ab "é\nc', 0
    edges = [0, 2, 3, 4, 5, 6, 7]
    runs = [source[start:end] for start in edges for end in edges if start < end]
    runs = [run for run in runs if run == run.strip()]
    keyword = {"x-quote": lambda validator, _, value, __: validator.descend(value, only_runs)}
    only_runs = {"anyOf": [{"not": {"type": "string"}}, {"enum": runs}]}
    reference = jsonschema.validators.extend(jsonschema.Draft202012Validator, keyword)
    for case in range(150):
        schema = record(a=random_schema(rng, 1), b={"type": "array", "items": random_schema(rng, 1), "maxItems": 2})
        for path, part in subschemas(schema):
            if "propertyNames" not in path and rng.random() < 0.5:
                part["x-quote"] = True
        try:
            constraint = build(uses=MANY if case % 2 else 1, json=schema, source=source, finish_within_max_tokens=True)
            constraint.start()
        except ConstraintError:
            continue
        for text in answers(constraint, rng, 3, budget=80):
            if not has_duplicate_keys(text):
                is_valid = reference(schema).is_valid(json.loads(text))
                assert constraint.validates(text) == is_valid and (is_valid or constraint.unenforced), (schema, text)
                checked += 1
    assert checked > 200


def has_duplicate_keys(text):
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(members)) < len(members) for members in objects)
