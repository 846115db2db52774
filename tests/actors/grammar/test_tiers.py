"""The table and the matcher must be impossible to tell apart."""

import pickle
import random

import pytest

from rayform import ConstraintError, StructuredOutputsParams
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.actors.grammar.table import TableCursor
from tests.actors.grammar.support import MANY, allowed, build, gpt2, sentencepiece, smollm, vocabulary_of

ORDER = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "maxLength": 20},
        "size": {"enum": ["small", "smaller", "größer", "雨", None, 1, 10]},
        "count": {"type": "integer", "minimum": -5, "maximum": 120},
        "price": {"type": "number", "minimum": 0},
        "due": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": '^[A-Z"]{2}-\\d+$'},
        "notes": {"type": "array", "items": {"type": ["string", "boolean"]}, "maxItems": 2},
    },
    "required": ["item", "count"],
}
CONSTRAINTS = {
    "schema": {"json": ORDER},
    "spaced": {"json": ORDER, "disable_any_whitespace": False},
    "number": {"json": {"type": "integer"}},
    "choices": {"choice": ["art", "artist", "artist's model", "é", "è", "🦜 parrot", "🦚", ""]},
    "only empty": {"choice": [""]},
    "regex": {"regex": r"(art|artist)+?: [a-f😀-😇]{2,30}( \d\d)?"},
    "grammar": {"grammar": 'root ::= word ("," " "? word)*\nword ::= "in" | "info" | [x-z]+'},
}


@pytest.mark.parametrize("tokenizer", [smollm, gpt2, sentencepiece])
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_tiers_give_the_same_masks_and_forced_tokens(name, tokenizer):
    vocabulary, rng = vocabulary_of(tokenizer()), random.Random(name)
    constraints = [build(vocabulary, uses, **CONSTRAINTS[name]) for uses in (1, MANY)]
    for _ in range(6):
        matcher, table = (constraint.start() for constraint in constraints)
        assert isinstance(table, TableCursor) and not isinstance(matcher, TableCursor)
        for _ in range(120):
            assert (matcher.can_end(), matcher.must_end()) == (table.can_end(), table.must_end())
            if table.must_end():
                break
            forced, options = table.forced_tokens(), allowed(table, vocabulary)
            assert matcher.forced_tokens() == forced
            assert allowed(matcher, vocabulary).tolist() == options.tolist()
            step = forced if forced and rng.random() < 0.7 else [int(rng.choice(options))]
            matcher.advance(step)
            table.advance(step)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "[ab]*a[ab]{40}"},
        {"regex": "[a-z]{1,10000000}"},
        {"json_object": True},
        {"json": {"type": "string", "pattern": "^a+b+$", "maxLength": 5}},
        {"grammar": 'start: "a"'},
    ],
)
def test_what_no_small_table_can_hold_gets_a_matcher(fields):
    assert not isinstance(build(uses=MANY, **fields).start(), TableCursor)


@pytest.mark.parametrize("uses", [1, MANY])
def test_a_grammar_works_from_read_only_buffers(uses):
    grammar = compile_grammar(StructuredOutputsParams(json=ORDER), vocabulary_of(), uses)
    buffers = []
    data = pickle.dumps(grammar, protocol=5, buffer_callback=buffers.append)
    shipped = pickle.loads(data, buffers=[buffer.raw().tobytes() for buffer in buffers])
    constraint = Constraint(shipped, pickle.loads(pickle.dumps(vocabulary_of())))
    assert constraint.accepts('{"item": "tea", "count": 2}')
    assert not constraint.accepts('{"item": "tea", "count": 121}')
    assert constraint.nbytes >= grammar.nbytes >= sum(buffer.raw().nbytes for buffer in buffers)


def test_a_table_cursor_names_its_row_among_distinct_masks():
    vocabulary = vocabulary_of()
    constraint = build(uses=MANY, regex="[ab]{1,50}")
    cursor = constraint.start()
    assert cursor.masks is constraint.start().masks
    assert len({row.tobytes() for row in cursor.masks}) == len(cursor.masks) == 3
    row = cursor.masks[cursor.mask_row]
    assert all(row[token // 32] >> token % 32 & 1 for token in allowed(cursor, vocabulary).tolist())


@pytest.mark.parametrize("uses", [1, MANY])
@pytest.mark.parametrize("token", ["c", "</s>"])
def test_a_token_outside_the_mask_is_an_error(uses, token):
    constraint = build(uses=uses, regex="[ab]*")
    with pytest.raises(ConstraintError):
        constraint.start().advance([sentencepiece().convert_tokens_to_ids(token)])
    assert constraint.accepts("ab")


@pytest.mark.parametrize("uses", [1, MANY])
def test_text_that_no_token_can_spell_is_an_error_and_not_an_empty_mask(uses):
    vocabulary = vocabulary_of(smollm())
    assert b"\x04" not in vocabulary.token_of
    with pytest.raises(ConstraintError):
        allowed(build(vocabulary, uses, choice=["\x04"]).start(), vocabulary)


@pytest.mark.parametrize("uses", [1, MANY])
class TestForcedTokens:
    def forced(self, uses, written="", **fields):
        vocabulary = vocabulary_of(smollm())
        cursor = build(vocabulary, uses, **fields).start()
        cursor.advance(vocabulary.spell(written.encode()))
        return [vocabulary.decode([token]) for token in cursor.forced_tokens()]

    def test_a_tail_that_a_longer_token_could_span_is_held_back(self, uses):
        assert self.forced(uses, json=ORDER) == ['{"', "item", '":']

    def test_a_tail_that_no_allowed_token_spans_is_forced(self, uses):
        schema = {"type": "object", "properties": {"age": {"enum": [1, 2]}}, "required": ["age"]}
        assert self.forced(uses, json=schema) == ['{"', "age", '":', " "]

    def test_nothing_is_held_back_at_the_end_of_the_answer(self, uses):
        spelled = smollm().tokenize("_payment_not_recognised")
        assert self.forced(uses, "card", choice=["card_payment_not_recognised", "cash"]) == spelled

    def test_nothing_is_forced_where_the_answer_can_end(self, uses):
        assert self.forced(uses, "bill", choice=["bill", "billing"]) == []

    def test_half_a_character_is_not_forced(self, uses):
        assert "".join(self.forced(uses, choice=["1🦜", "1🦚"])) == "1"
