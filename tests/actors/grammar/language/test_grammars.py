import itertools
import random

import pytest

from rayform import ConstraintError
from rayform.actors.grammar.language.expressions import Lexeme, reachable
from rayform.actors.grammar.language.gbnf import read_gbnf
from rayform.actors.grammar.language.lexing import with_safe_lexemes
from tests.actors.grammar.support import answers, build

LONGEST = 5
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in itertools.product("ab", repeat=length)]
TERMINALS = {
    **{f'"{text}"': {text} for text in ["", "a", "b", "ab", "ba", "aab", "abab"]},
    "[ab]": {"a", "b"},
    '"a"+': {"a" * count for count in range(1, LONGEST + 1)},
    '("ab" | "b")?': {"", "ab", "b"},
}


def derived(rules):
    """The short texts of each rule, by brute force."""
    texts = TERMINALS | {name: set() for name in rules}
    while True:
        before = dict(texts)
        for name, options in rules.items():
            for option in options:
                found = {""}
                for symbol in option:
                    found = {head + tail for head in found for tail in texts[symbol] if len(head + tail) <= LONGEST}
                texts[name] = texts[name] | found
        if texts == before:
            return texts


@pytest.mark.parametrize("seed", range(80))
def test_gbnf_allows_exactly_the_texts_that_it_derives(seed):
    rng = random.Random(seed)
    names = ["root", "x-1", "Y_2"]
    symbols = [*TERMINALS, *names, *names]
    rules = {name: [rng.choices(symbols, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3))] for name in names}
    source = "\n".join(f"{name} ::= {' | '.join(map(' '.join, options))}" for name, options in rules.items())
    expected = derived(rules)["root"]
    try:
        constraint = build(grammar=source)
    except ConstraintError as error:
        assert "never end" in str(error) and not expected
        return
    assert set(filter(constraint.accepts, TEXTS)) == expected, source
    assert all(map(constraint.validates, answers(constraint, rng, 3, limit=30)))


@pytest.mark.parametrize("tail", ['"pet"', '"pet" | "(" root ")"'])
def test_a_literal_that_starts_another_loses_no_text(tail):
    constraint = build(grammar=f'root ::= head tail?\nhead ::= "car" | "carp"\ntail ::= {tail}')
    assert all(map(constraint.accepts, ["car", "carp", "carpet", "carppet"]))
    assert not any(map(constraint.accepts, ["carpe", "pet"]))


def test_a_string_in_a_recursive_grammar_stays_one_lexeme():
    source = r'root ::= "\"" [^"]* "\"" | "[" root ("," root)* "]"'
    bodies = [part.body for part in reachable(with_safe_lexemes(read_gbnf(source))) if isinstance(part, Lexeme)]
    assert bodies == [read_gbnf(r'root ::= "\"" [^"]* "\""')]


def test_gbnf_syntax():
    source = '# start: a comment\nroot ::= "start: " (\n  [\\x41-C\\]]{2} |  # either\n  "é\\n" . )\n  [^a-z]{1,}'
    constraint = build(grammar=source)
    assert constraint.accepts("start: A]1") and constraint.accepts("start: é\nz雨雨")
    assert not constraint.accepts("start: AD1") and not constraint.accepts("start: ABz")


def test_a_long_chain_of_rules():
    source = "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(500)) + 'r500 ::= "c"'
    constraint = build(grammar=source)
    assert constraint.accepts("a" * 500 + "c") and not constraint.accepts("a" * 499 + "c")


def test_lark():
    source = """
        // Not GBNF, although this has ::= in it.
        ?start: sum "::=" tail?
        sum: NUMBER | sum "+" sum
           | "(" sum ")"
        tail: %json {"type": "array", "items": {"const": "<a>"}}
        %import common.INT -> NUMBER
        %ignore " "
    """
    constraint = build(grammar=source)
    assert constraint.accepts("(1 + 23) + 4 ::=") and constraint.accepts('1::=["<a>"]')
    assert constraint.error("(1 + ") == "the answer ends before the grammar is complete"
    assert constraint.error("1 + x") == "the answer departs from the grammar after '1 + '"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('item ::= "a"', "no rule named root"),
        ('root ::= "a"\nnext ::= missing', "missing is not defined, at line 2, column 10"),
        ('root ::= "a"\nroot ::= "b"', "defined twice, at line 2"),
        ('root ::= "a', "never closed"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a" root', "never end: root"),
        ("root ::= <[1]>", "should be here"),
        ('start: "a" missing', "missing"),
        ('start: "a" | (', r"1\(\d+\)"),
        ('start: "a" start', "start, which never ends"),
        ('start: "a" | loop\nloop: "(" loop ")"', "loop, which never ends, at line 2"),
        ('start: "a" <[1]>', "special token"),
        ("just some words", "cannot be compiled"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_place(source, message):
    with pytest.raises(ConstraintError, match=message):
        build(grammar=source)
