"""Masks that are computed together, on other threads."""

from contextlib import suppress

import numpy as np
import pytest

from rayform import StructuredOutputsParams
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.actors.grammar.matcher import compute_masks
from rayform.actors.grammar.vocabulary import Vocabulary
from rayform.params.structured import ConstraintError
from tests.actors.engine.support import small_tokenizer


def test_they_are_those_of_the_table_and_a_failed_cursor_fails_alone():
    vocabulary = Vocabulary.from_tokenizer(small_tokenizer())
    params = StructuredOutputsParams(regex="[a-z]{2,5} is [0-9]{1,2}")
    matcher, table = (Constraint(compile_grammar(params, vocabulary, uses), vocabulary) for uses in (1, 10**6))
    pairs = [(matcher.start(), table.start()) for _ in range(6)]
    for pair, text in zip(pairs, [b"", b"a", b"abcde", b"ab is ", b"ab is 1", b"ab is 12"], strict=True):
        for cursor in pair:
            cursor.advance(vocabulary.spell(text))
    with suppress(ConstraintError):
        (failed := matcher.start()).advance(vocabulary.spell(b"1"))

    compute_masks([failed, *(cursor for cursor, _ in pairs)])
    actual, expected = np.empty((2, vocabulary.mask_words), np.uint32)
    for cursor, tabled in pairs:
        cursor._compute_mask = None
        cursor.fill_mask(actual)
        tabled.fill_mask(expected)
        assert actual.tolist() == expected.tolist() and cursor.can_end() == tabled.can_end()
    with pytest.raises(ConstraintError):
        failed.fill_mask(actual)
