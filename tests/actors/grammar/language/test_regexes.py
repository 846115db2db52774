import itertools
import random
import re

import pytest

from rayform import ConstraintError
from tests.actors.grammar.support import MANY, answers, build, dumps, standard

TEXTS = ["".join(letters) for length in range(4) for letters in itertools.product('ab1"', repeat=length)]


def random_regex(rng, depth=3, assertions=True):
    kind = rng.random() if depth else 0
    if kind < 0.25:
        return rng.choice(["a", "b", '"', ".", r"\d", "[^a]", "[a-b]", "ab", *["^", "$"] * assertions])
    if kind < 0.45:
        return f"(?:{random_regex(rng, depth - 1, False)}){rng.choice(['*', '+?', '?', '{2}', '{1,2}', '{2,}'])}"
    left, right = (random_regex(rng, depth - 1, assertions) for _ in range(2))
    if kind < 0.55 and assertions:
        return f"(?{rng.choice('=!')}{random_regex(rng, 1, False)}{rng.choice(['', '$'])}){right}"
    return f"({left}|{right})" if kind < 0.7 else left + right


@pytest.mark.parametrize("seed", range(60))
def test_a_regex_matches_as_in_python(seed):
    rng = random.Random(seed)
    regex = random_regex(rng)
    expected = [text for text in TEXTS if re.fullmatch(regex, text)]
    try:
        constraint = build(uses=rng.choice([1, MANY]), regex=regex)
    except ConstraintError as error:
        assert "no text can satisfy" in str(error) and not expected
        return
    assert [text for text in TEXTS if constraint.accepts(text)] == expected
    assert [text for text in TEXTS if constraint.validates(text)] == expected
    assert all(re.fullmatch(regex.replace("$", r"\Z"), text) for text in answers(constraint, rng, 5))


@pytest.mark.parametrize("seed", range(60))
def test_a_pattern_matches_anywhere_in_a_string(seed):
    rng = random.Random(seed)
    pattern = random_regex(rng)
    expected = [text for text in TEXTS if re.search(pattern, text)]
    try:
        constraint = standard({"type": "string", "pattern": pattern})
    except ConstraintError as error:
        assert "no value can satisfy" in str(error) and not expected
        return
    assert not constraint.unenforced
    assert [text for text in TEXTS if constraint.accepts(dumps(text))] == expected
    assert all(map(constraint.validates, answers(constraint, rng, 3, limit=100)))


@pytest.mark.parametrize(
    "regex",
    [
        *(r"\w+", r"(?a)\w+", r"[^\W\d]+", r"\s\S", r"(?i)é[a-c]", r"(?i:a)b", r"(?s).", ".", r"[]a]+", r"[a\]-]+"),
        *(r"\x41\u00e9?", r"a{,2}", "a{", "a/b", r"\Aa\Z", r"(?P<n>a)b", r"(?x) a b  # why", r"\101", "(a|)b(?#c)"),
    ],
)
def test_pythons_syntax(regex):
    constraint = build(regex=regex)
    for text in [
        "",
        "a",
        "A",
        "aa",
        "ab",
        "Ab",
        "AB",
        "É",
        "ÉB",
        "Aé",
        "٣",
        "\n",
        "\xa0a",
        "]a",
        "-",
        "a{",
        "a/b",
        "b",
    ]:
        assert constraint.accepts(text) == bool(re.fullmatch(regex, text)), text


def test_unicode_properties():
    constraint = build(regex=r"\p{Lu}\p{Greek}+")
    assert constraint.accepts("Éλω") and not constraint.accepts("éλω") and not constraint.accepts("Élo")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"^[\w-.]+$", "a-b.c", "a b"), (r"^\_\@$", "_@", "@"), ("^{id}$", "{id}", "id"), ("^[^]$", "\n", "ab")],
)
def test_patterns_that_only_browsers_take_are_read_as_they_read_them(pattern, good, bad):
    constraint = standard({"type": "string", "pattern": pattern})
    assert constraint.accepts(dumps(good)) and constraint.validates(dumps(good))
    assert not constraint.accepts(dumps(bad)) and not constraint.validates(dumps(bad))


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        ("ab(c", "never closed, at position 2"),
        ("a)", "closes no group, at position 1"),
        ("a[b", "never closed, at position 1"),
        ("a**", "nothing to repeat, at position 2"),
        ("[z-a]", "backwards"),
        ("a{3,2}", "maximum is below"),
        (r"\q", "not a known escape"),
        ("a\\", "ends too soon"),
        (r"\p{Nonsense}", "names no character or property"),
        (r"(a)\1", "backreference is not supported, at position 3"),
        (r"(?<=a)b", "lookbehind is not supported"),
        (r"\bword", "word boundary is not supported"),
        (r"[^\s\S]", "no text can satisfy"),
        ("a$b", "no text can satisfy"),
        ("(?=b)a", "no text can satisfy"),
    ],
)
def test_a_bad_regex_is_refused_with_its_place(regex, message):
    with pytest.raises(ConstraintError, match=message):
        build(regex=regex)


@pytest.mark.parametrize("uses", [1, MANY])
@pytest.mark.parametrize(
    ("labels", "others"),
    [
        (["go", "goal", "goal kick", "no 1", "no 10"], ["g", "goa", "goal ", "no 100", "gogo", ""]),
        (["F#", "[x]", "y|z", "1.0", 'a "b"', "c:\\new", "up\ndown", "^.*$"], ["x", "y", "1x0", "c:\new", "up\\ndown"]),
    ],
)
def test_choices_are_literal_and_each_is_complete(uses, labels, others):
    constraint = build(uses=uses, choice=labels)
    assert all(constraint.accepts(label) and constraint.validates(label) for label in labels)
    assert not any(constraint.accepts(text) or constraint.validates(text) for text in others)
    assert set(answers(constraint, random.Random(0), 200)) == set(labels)
