import random

import pytest

from rayform.jobs.spec.template import Template

CELLS = {"text": "T", "first name": "F", "dc:title": "D", "a.b": "A", "0": "Z"}


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("Text: {text}", "Text: T"),
        ("{text}{text} {first name}", "TT F"),
        ("{a.b} {0} {dc:title}", "A Z D"),
        ("{{text}} and {{other}}", "{text} and {other}"),
        ('Like {"a": {"b": 1}}: {text}', 'Like {"a": {"b": 1}}: T'),
        ('{"quote": "{text}", "n": {0}}', '{"quote": "T", "n": Z}'),
        ("{'a', 'b'} {} { } {{}} { }}", "{'a', 'b'} {} { } {{}} { }}"),
        ("{text:>10} %s $HOME \\1", "{text:>10} %s $HOME \\1"),
    ],
)
def test_only_columns_are_substituted(text, filled):
    assert Template(text, CELLS).fill(CELLS) == filled


@pytest.mark.parametrize("name", ["txt", "Text", " text ", "text!r"])
def test_a_missing_column_gets_the_nearest_name(name):
    with pytest.raises(ValueError, match="did you mean 'text'"):
        Template(f"{{{name}}}", CELLS)


def test_attributes_are_not_evaluated():
    with pytest.raises(ValueError, match="__class__"):
        Template("{text.__class__}", CELLS)


def test_a_cell_is_never_expanded():
    generator = random.Random(0)
    template = Template("<{a}|{b}>", ["a", "b"])
    for _ in range(500):
        a, b = ("".join(generator.choices(["{", "}", "a", "b", "{b}", "\\1", "%s"], k=6)) for _ in range(2))
        assert template.fill({"a": a, "b": b}) == f"<{a}|{b}>"
