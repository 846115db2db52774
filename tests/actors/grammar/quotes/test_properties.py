"""Masks and validation against the whole list of answers that a small source allows, found by brute force."""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import pairwise, product
from random import Random

import pytest
import regex

from rayform import ConstraintError
from tests.actors.grammar.support import MANY, allowed, build, dumps, sentencepiece, smollm, vocabulary_of

pytestmark = pytest.mark.sweep

PIECES = [
    *['"', '"', "\\", "\\n", "\n", "\r\n", "\t", "\x01", " ", " ", " ", ",", ".", ":", "/", "(", "}", '",', '"]', "-"],
    *["a", "ab", "abc", "true", "null", "The", "10", "0", "é", "e\u0301", "да", "서울", "नमस्ते"],
    *["😀", "👩‍🔬", "雨", "北京", "です", "ไทย"],
]
RULES = [
    *[{}] * 3,
    {"minLength": 3},
    {"maxLength": 2},
    {"minLength": 2, "maxLength": 4},
    {"pattern": "a"},
    {"pattern": "^[^ ]+$", "maxLength": 5},
    {"pattern": '^[a-z"\\\\\\n]+$', "minLength": 2},
    {"pattern": "[0-9雨😀]$"},
    {"pattern": "^[^,]{2,3}$"},
    {"enum": ["ab", '"', "雨", "a ", "\\\n"]},
]


def is_letter(character):
    unspaced = unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "THAI", "HANGUL"))
    return character.isalpha() and not unspaced


@cache
def edges_of(source):
    """Return the offsets that split no grapheme cluster, word or number, for the few kinds that PIECES can make."""
    clusters = list(regex.finditer(r"\X", source))
    in_words = {right.start() for left, right in pairwise(clusters) if is_letter(left[0][0]) and is_letter(right[0][0])}
    numbers = regex.finditer(r"(?:(?<![\p{Cased}\d-])-)?(?:\d+(?:[.,]\d+)?|(?<![\w.])\.\d+)", source)
    in_numbers = {offset for number in numbers for offset in range(number.start() + 1, number.end())}
    return {0, *(cluster.end() for cluster in clusters)} - in_words - in_numbers


def is_quote(source, start, end):
    return {start, end} <= edges_of(source) and source[start:end] == source[start:end].strip() != ""


def meets(value, rules):
    pattern = re.sub(r"\$$", r"\\Z", rules.get("pattern", ""))
    fits = rules.get("minLength", 1) <= len(value) <= rules.get("maxLength", len(value))
    return fits and re.search(pattern, value) and value in rules.get("enum", [value])


def runs(source, rules):
    pairs = product(edges_of(source), repeat=2)
    return sorted({source[at:end] for at, end in pairs if is_quote(source, at, end) and meets(source[at:end], rules)})


def quote(rules):
    return {"type": "string", "x-quote": True, **rules}


def record(**members):
    return {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}


# Each takes the schemas of two quotes and their runs, and gives a schema with all its values.
SHAPES = {
    "alone": lambda a, b, xs, ys: (a, xs),
    "nested": lambda a, b, xs, ys: (
        record(a=a, b=record(c={"anyOf": [b, {"type": "null"}]})),
        [{"a": x, "b": {"c": y}} for x in xs for y in [*ys, None]],
    ),
    "array": lambda a, b, xs, ys: (
        {"type": "array", "items": a, "maxItems": 2},
        [[], *([x] for x in xs), *map(list, product(xs, xs))],
    ),
    "union of strings": lambda a, b, xs, ys: (
        {"type": "array", "items": {"anyOf": [a, b, {"enum": ["ab c", "", 10]}]}, "minItems": 2, "maxItems": 2},
        list(map(list, product({*xs, *ys, "ab c", "", 10}, repeat=2))),
    ),
    "union of objects": lambda a, b, xs, ys: (
        {"anyOf": [record(q=a, n={"const": 1}), record(q=b, n={"const": "2"}), record(q={"const": "a"}, n=b)]},
        [*({"q": x, "n": 1} for x in xs), *({"q": y, "n": "2"} for y in ys), *({"q": "a", "n": y} for y in ys)],
    ),
}


@cache
def tokens_by_text(vocabulary):
    tokens = defaultdict(list)
    for token, text in enumerate(vocabulary.token_bytes):
        tokens[text].append(token)
    return dict(tokens)


def follow_one_answer(constraint, vocabulary, rests, rng):
    """`rests` has what is left of each answer that is still possible."""
    cursor, tokens = constraint.start(), tokens_by_text(vocabulary)
    while True:
        starts = {rest[:length] for rest in {rest[:24] for rest in rests} for length in range(1, len(rest) + 1)}
        expected = sorted(token for start in starts for token in tokens.get(start, ()))
        assert allowed(cursor, vocabulary).tolist() == expected
        assert (cursor.can_end(), cursor.must_end()) == (b"" in rests, rests == {b""})
        assert vocabulary.join(cursor.closing_tokens()) in rests
        forced = cursor.forced_tokens()
        assert all(rest.startswith(vocabulary.join(forced)) for rest in rests)
        if not expected:
            return
        longest = max(rng.choices(expected, k=2), key=lambda token: len(vocabulary.token_bytes[token]))
        step = forced if forced and rng.random() < 0.5 else [longest]
        cursor.advance(step)
        text = vocabulary.join(step)
        rests = {rest[len(text) :] for rest in rests if rest.startswith(text)}


@pytest.mark.parametrize("tokenizer", [sentencepiece, smollm])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_mask_holds_exactly_the_tokens_that_lead_to_an_answer(shape, tokenizer):
    rng, vocabulary = Random(f"{shape} {tokenizer.__name__}"), vocabulary_of(tokenizer())
    for case in range(12):
        first, second = rng.choices(RULES, k=2)
        schema, _ = SHAPES[shape](quote(first), quote(second), [], [])
        is_compact = case % 3 == 0  # Then one token can close a quote and open the next.
        spacing = {"whitespace_pattern": ""} if is_compact else {}
        compiled = build(vocabulary, MANY if case % 2 else 1, json=schema, finish_within_max_tokens=True, **spacing)
        for _ in range(5):
            source = "".join(rng.choices(PIECES, k=rng.randint(0, 6)))
            _, values = SHAPES[shape](schema, schema, runs(source, first), runs(source, second))
            answers = {dumps(value, is_compact).encode() for value in values}
            constraint = compiled.with_source(source)
            if not answers:
                with pytest.raises(ConstraintError, match="the source cannot supply the quote required at #"):
                    constraint.start()
            for _ in range(3 if answers else 0):
                follow_one_answer(constraint, vocabulary, answers, rng)


@pytest.mark.parametrize("rules", RULES[2:], ids=str)
def test_masks_validation_and_spans_agree_on_every_substring(rules):
    rng = Random(str(rules))
    compiled = build(json=record(q={"anyOf": [quote(rules), {"type": "null"}]}), uses=MANY)
    for _ in range(12):
        source = "".join(rng.choices(PIECES, k=rng.randint(4, 12)))
        constraint, quotes = compiled.with_source(source), set(runs(source, rules))
        substrings = {source[start:end] for start, end in product(range(len(source) + 1), repeat=2)}
        altered = {change(value) for value in quotes for change in (str.upper, lambda value: value[::-1])}
        for value in substrings | altered:
            text = dumps({"q": value})
            assert constraint.accepts(text) == constraint.validates(text) == (value in quotes), (source, value)
            if value in quotes:
                [span] = constraint.spans(text)
                assert span.path == "/q" and source[span.start : span.end] == value
                assert is_quote(source, span.start, span.end)


def test_a_source_that_repeats_itself_has_the_same_masks():
    """Its runs have hundreds of occurrences, which the index keeps in another form."""
    rng, vocabulary = Random(0), vocabulary_of(smollm())
    rules = {"maxLength": 14}
    compiled = build(vocabulary, json=quote(rules), finish_within_max_tokens=True)
    source = "".join(rng.choices(["ab ab ab ab ", "abc ", '"雨" ', "--------"], [8, 1, 1, 1], k=120))
    pairs = ((at, at + length) for at in range(len(source)) for length in range(1, 15))
    answers = {dumps(source[start:end]).encode() for start, end in pairs if is_quote(source, start, end)}
    for _ in range(30):
        follow_one_answer(compiled.with_source(source), vocabulary, answers, rng)
