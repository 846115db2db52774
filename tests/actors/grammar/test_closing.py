import random

import pytest

from tests.actors.grammar.support import MANY, build, smollm, vocabulary_of, walk

REPORT = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "minLength": 3, "maxLength": 30},
        "day": {"type": "string", "format": "date"},
        "scores": {"type": "array", "items": {"type": "number", "minimum": 10}, "minItems": 2},
        "note": {"type": "string"},
    },
    "required": ["title", "day", "scores"],
}
CONSTRAINTS = {
    "schema": {"json": REPORT},
    "spaced": {"json": REPORT, "disable_any_whitespace": False},
    "recursive": {"json": {"type": "array", "items": {"anyOf": [{"$ref": "#"}, REPORT]}, "minItems": 1}},
    "any object": {"json_object": True},
    "filtered": {"json": {"type": "string", "pattern": "^[a-z]+@é$", "minLength": 9}},
    "regex": {"regex": r"[a-zé🦜]+ \d{3}"},
    "choice": {"choice": ["a rather long label, with commas", "a short one", "no"]},
}


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize("tokenizer", [smollm, None])
def test_an_answer_closes_within_any_budget_that_fits_one_and_alike_in_both_tiers(name, tokenizer):
    vocabulary = vocabulary_of(tokenizer and tokenizer())
    tiers = [build(vocabulary, uses, finish_within_max_tokens=True, **CONSTRAINTS[name]) for uses in (1, MANY)]
    least = len(tiers[0].start().closing_tokens())
    for budget in range(least, least + 24, 2):
        tokens, other = (walk(tier, random.Random(budget), vocabulary, budget) for tier in tiers)
        assert tokens == other and len(tokens) <= budget
        assert tiers[0].error(vocabulary.decode(tokens)) is None


def closing(**fields):
    vocabulary = vocabulary_of(smollm())
    tokens = build(vocabulary, finish_within_max_tokens=True, **fields).start().closing_tokens()
    return [vocabulary.decode([token]) for token in tokens]


def test_the_closing_is_shortest_in_tokens_and_not_in_bytes():
    assert closing(choice=["1 2 3", "international"]) == ["international"]


def test_a_minimum_length_is_filled_with_long_tokens():
    pieces = closing(json={"type": "string", "minLength": 600})
    assert len("".join(pieces)) == 602 and len(pieces) < 30


def test_asking_does_not_move_the_cursor():
    vocabulary = vocabulary_of()
    cursor = build(regex="a|bxyz", finish_within_max_tokens=True).start()
    assert cursor.can_close_after([vocabulary.token_of[b"b"]], 3)
    assert not cursor.can_close_after([vocabulary.token_of[b"b"]], 2)
    assert vocabulary.decode(cursor.closing_tokens()) == "a"
