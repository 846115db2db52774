"""The warnings about a run's answers: each appears when it should, and a good run gets none."""

import random

import pytest

from tests.jobs.report.support import constrained, report, valid, write_output
from tests.jobs.support import numbered

SKEWED = numbered(100) | {"gold": (["ham"] * 9 + ["spam"]) * 10}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "city": {"type": ["string", "null"]},
        "mood": {"anyOf": [{"$ref": "#/$defs/Mood"}, {"type": "null"}]},
        "friends": {"type": "array", "items": {"type": "string"}},
    },
    "$defs": {"Mood": {"enum": ["glad", "sad"]}},
}
EXAMPLES = [
    {
        "text": "Ada of Paris is glad with Bob.",
        "answer": {"name": "Ada", "city": "Paris", "mood": "glad", "friends": ["Bob"]},
    }
]


def warnings(folder, table, answers, gold_column=None, examples=None, **constraint):
    arguments = {"sampling_params": constrained(**constraint), "examples": examples, "shard_rows": 7}
    figures, page = report(write_output(folder, table, list(map(valid, answers)), **arguments), gold_column)
    assert page.partition('class="tiles"')[0].count('class="warning') == len(figures["warnings"])
    return figures["warnings"]


def test_one_label_for_every_row_gets_both_warnings(tmp_path):
    same, baseline = warnings(tmp_path, SKEWED, ["ham"] * 100, "gold", choice=["ham", "spam"])
    assert "the same answer: 'ham' in 100 of 100" in same
    assert "no better than the baseline: the answers get 90%, and always answering 'ham' gets 90%" in baseline


@pytest.mark.parametrize("gold_column", [None, "gold"])
def test_a_good_run_on_a_skewed_table_gets_none(tmp_path, gold_column):
    answers = ["ham"] * 40 + SKEWED["gold"][40:]
    assert warnings(tmp_path, SKEWED, answers, gold_column, choice=["ham", "spam"]) == []


def test_gold_values_can_confirm_a_rare_label(tmp_path):
    gold = ["ham"] * 99 + ["spam"]
    assert warnings(tmp_path, numbered(100) | {"gold": gold}, gold, "gold", choice=["ham", "spam"]) == []


def test_among_many_choices_a_smaller_share_is_suspect(tmp_path):
    choices = [f"intent {number}" for number in range(77)]
    table = numbered(150) | {"gold": (choices * 2)[:150]}  # The answers beat the baseline, which excuses nothing.
    [warning] = warnings(tmp_path, table, choices[:14] + choices[:1] * 136, "gold", choice=choices)
    assert "'intent 0' in 137 of 150" in warning


def test_a_few_rows_prove_nothing(tmp_path):
    assert warnings(tmp_path, numbered(12), ["ham"] * 12, choice=["ham", "spam"]) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        ({"city": "Cork"}, None),
        ({"city": None}, "nearly always null: city in 60 of 60"),
        ({"mood": "sad"}, "the same answer in a field: mood is 'sad' in 60 of 60"),
        ({"name": "Ada"}, "copying the few-shot examples: 60 of 60 valid answers"),
        ({"friends": ["Eve", "Bob"]}, "such as 'Bob'"),
    ],
)
def test_fields(tmp_path, change, expected):
    draw = random.Random(0)
    people = [
        {
            "name": f"P{row}",
            "city": draw.choice(["Paris", "Cork"]),
            "mood": draw.choice(["glad", "sad"]),
            "friends": [f"F{row}"],
        }
        for row in range(60)
    ]
    table = {"text": [f"{each['name']} lives in {each['city'].upper()}." for each in people]}
    found = warnings(tmp_path, table, [each | change for each in people], examples=EXAMPLES, json=PERSON)
    assert [expected in each for each in found] == [True] * bool(expected), found
