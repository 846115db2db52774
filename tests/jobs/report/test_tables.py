"""`rayform.report` on the tables that `map_table` returns."""

import html
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayform
from rayform.jobs.api.frames import frame_of
from tests.jobs.report.support import constrained, not_valid, scored, valid, write_output
from tests.jobs.support import numbered

KINDS = {"arrow": pa.table, "pandas": pd.DataFrame, "polars": pl.DataFrame}
DISH = {
    "type": "object",
    "properties": {
        "dish": {"type": "string", "x-quote": True},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"type": "integer"}},
    },
}
CASES = {
    "labels": (
        constrained(choice=["a", "b"], score_choices=True),
        [
            scored({"a": 0.9, "b": 0.1}),
            scored({"a": 0.3, "b": 0.7}),
            not_valid("no", "error"),
            scored({"a": 0.6, "b": 0.4}),
        ],
        ["a", "b", "b", "b"],
    ),
    "objects": (
        constrained(json=DISH),
        [valid({"dish": "Is", "day": "2031-05-04", "tags": [1, 2]}, spans=[{"path": "/dish", "start": 0, "end": 2}])]
        * 3
        + [not_valid("no")],
        ['{"day": "2031-05-04", "tags": [2]}'] * 4,
    ),
    "text": ({}, [valid("one"), valid("two")] * 2, ["one"] * 4),
    "no valid row": (constrained(json=DISH), [not_valid("no", "error")] * 4, ['{"dish": "x", "day": null}'] * 4),
}


def rounded(report):
    """The last digit of a mean depends on the batches."""
    return json.loads(json.dumps(dict(report)), parse_float=lambda text: round(float(text), 9))


def as_returned(kind, table, out):
    answers = pq.read_table(out).drop_columns(list(table))
    return frame_of(KINDS[kind](table)).beside(range(len(answers)), answers)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES)
def test_a_table_gives_the_figures_of_the_folder(tmp_path, kind, case):
    params, answers, gold = CASES[case]
    table = {"text": numbered(4)["text"], "gold": gold}
    out = write_output(tmp_path, table, answers, sampling_params=params, output_prefix="x_")
    frame = as_returned(kind, table, out)
    ours, theirs = rayform.report(frame, gold_column="gold"), rayform.report(out, gold_column="gold")
    assert rounded(ours) == rounded(theirs)
    assert ours.html.count("<mark") == theirs.html.count("<mark")
    assert "an even number?" in ours.html
    assert rayform.report(frame, against=out)["changed"] == 0


def test_a_sorted_frame_with_a_gold_column_added_later(tmp_path):
    params, answers, gold = CASES["labels"]
    table = {"text": numbered(4)["text"]}
    frame = pd.read_parquet(write_output(tmp_path, table, answers, sampling_params=params))
    result = rayform.report(frame.assign(gold=gold).sort_values("confidence"), "gold", against=frame.iloc[[3, 0, 1]])
    assert (result["accuracy"], result["compared_rows"], result["changed"]) == (0.5, 3, 0)
    assert "Accuracy: 50% (2 of 4)" in str(result)
    assert html.escape("<h2>Accuracy") in result._repr_html_()
    result.save(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == result.html


def test_a_table_with_no_answers_or_several_sets_is_explained():
    with pytest.raises(rayform.InputError, match="give a table as map_table returned it"):
        rayform.report(pa.table({"text": ["a"]}))
    with pytest.raises(rayform.InputError, match=r"set output_prefix to one of \['', 'b_'\]"):
        rayform.report(pa.table({"row_index": [0], "valid": [True], "b_row_index": [0], "b_valid": [True]}))
