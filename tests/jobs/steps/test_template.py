import random

import pytest

from rayform.jobs.steps.template import Template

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


@pytest.mark.parametrize(
    "written",
    [
        *("{{ text }}", "{{text}}", "{{{text}}}", "{{ Text }}", "{{ row.text }}", "{{- text -}}", "{{ text | upper }}"),
        *("{{ text | truncate: 100 }}", "{text:.100}", "{text: .100}", "{text!r:>10}", "{text[:100]}", "{text:%Y}"),
        *("{row['text']}", '{"text"}', "{text:-none}", "$text", "%(text)s", "\uff5btext\uff5d", "{text"),
    ],
)
def test_another_languages_placeholder_is_warned_of(written):
    [warning] = Template(f"{{first name}} wrote {written} and {written} to {{0}}", CELLS).warnings
    assert warning.startswith(f"{written} in the prompt is plain text, so the model never sees the column 'text'")
    assert "only {text} stands" in warning


def test_the_warning_names_the_column_that_was_meant():
    [warning] = Template('{"to": "{{ first name }}"}', ["name", "first name"]).warnings
    assert "only {first name} stands" in warning


@pytest.mark.parametrize(
    "text",
    [
        "Put {text} where {{text}} is",
        'Answer like {"text": "...", "n": 1} or {text: string} about {0}',
        "{0} costs $5, in <text>text</text> and {{other}} or {{context}}",
        "{'text', 'image'}",
        "{first name}",
    ],
)
def test_braces_that_hide_no_cell_get_no_warning(text):
    assert Template(text, [*CELLS, "name", ""]).warnings == []


def test_a_dollar_before_the_braces_hides_nothing():
    assert Template("${text}", CELLS).fill(CELLS) == "$T"
