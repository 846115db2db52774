"""The report's figures, against counts made by hand and by numpy."""

import datetime
import json
import random
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import rayform
from rayform.jobs.report import output as reading
from rayform.jobs.report import tallies
from tests.jobs.report.support import constrained, not_valid, report, scored, valid, write_output
from tests.jobs.support import numbered
from tests.support.quiet import ROOT

VENUE = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "stars": {"type": ["integer", "null"]},
        "open": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "place": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
LABELS = ["billing", "delivery", "account"]


def test_counts_and_causes(tmp_path):
    answers = [
        valid("yes"),
        not_valid("the answer was cut off at 64 tokens: raise max_tokens", "length"),
        not_valid("the prompt has 9000 tokens, and the context is 8192", "error"),
        not_valid("the prompt has 12345 tokens, and the context is 8192", "error"),
        not_valid("column 'text' is null", "error"),
        not_valid("column 'id' is null", "error"),
        not_valid("the answer fails at /a: 3 is odd"),
    ]
    figures, _ = report(write_output(tmp_path, numbered(7), answers, shard_rows=3))
    counts = {name: figures[name] for name in ("rows", "samples", "valid", "cut_off", "failed", "invalid")}
    assert counts == {"rows": 7, "samples": 7, "valid": 1, "cut_off": 1, "failed": 4, "invalid": 1}
    assert next(iter(figures["causes"].items())) == (answers[2]["error"], 2)
    assert len(figures["causes"]) == 5
    assert (figures["finished"], figures["warnings"]) == (True, [])
    assert "accuracy" not in figures


def test_the_samples_of_a_row_share_its_prompt(tmp_path):
    answers = [[valid("one two"), not_valid("no")]] * 3
    figures, page = report(write_output(tmp_path, numbered(3), answers, sampling_params={"n": 2}))
    assert (figures["rows"], figures["samples"], figures["valid"], figures["input_tokens"]) == (3, 6, 3, 20 + 21 + 22)
    assert "row 2, sample 1" in page


def test_each_field_has_its_distribution_and_nulls(tmp_path):
    answers = [
        valid({"name": "A", "stars": 5, "tags": ["x", "y"], "place": {"city": "Cork"}}),
        valid({"name": "A", "stars": None, "tags": [], "open": True}),
        valid({"name": "null", "stars": 2, "tags": ["x"]}),
        not_valid("no", text='{"name": "B"}'),
    ]
    figures, _ = report(write_output(tmp_path, numbered(4), answers, sampling_params=constrained(json=VENUE)))
    fields = figures["distributions"]
    assert {name: (field["count"], field["nulls"], field["values"]) for name, field in fields.items()} == {
        "name": (3, 0, {"A": 2, '"null"': 1}),
        "stars": (3, 1, {"5": 1, "2": 1}),
        "open": (3, 2, {"true": 1}),
        "tags": (3, 0, {}),
        "tags[]": (3, 0, {"x": 2, "y": 1}),
        "place": (3, 2, {}),
        "place.city": (1, 0, {"Cork": 1}),
    }
    assert (fields["stars"]["numbers"]["mean"], fields["tags"]["items"]["max"]) == (3.5, 2)


@pytest.mark.parametrize("spell", [lambda gold: gold, json.dumps], ids=["struct", "JSON text"])
def test_accuracy_by_key_counts_a_row_that_is_not_valid_as_wrong(tmp_path, spell):
    gold = {"name": "A", "stars": None, "place": {"city": "Cork"}}
    answers = [
        valid({"name": "A", "open": True, "place": {"city": "Cork"}}),
        valid({"name": "a", "stars": None, "place": {"city": "Cork"}}),
        valid({"name": "A", "stars": 0}),
        not_valid("no", text=json.dumps(gold)),
        valid({"name": "unlabelled"}),
    ]
    table = numbered(5) | {"gold": [*[spell(gold)] * 4, None]}
    figures, page = report(write_output(tmp_path, table, answers, sampling_params=constrained(json=VENUE)), "gold")
    assert (figures["gold_rows"], figures["accuracy"]) == (4, 0.25)
    assert figures["fields"] == {"name": 0.5, "stars": 0.5, "place": 0.5}
    assert figures["nested_fields"] == {"place.city": 0.5}
    assert figures["mistakes"]["name"] == [{"gold": "A", "answer": "a", "rows": 1}]
    assert "Wrong only in case or spacing: 1." in page


@pytest.mark.parametrize(
    ("schema", "answer", "right", "wrong"),
    [
        ({"type": "integer"}, 3, " 3.0 ", "3 stars"),
        ({"type": "integer"}, 3, 3.0, 3.5),
        ({"type": "number"}, 0.1, pa.scalar(0.1, pa.float32()), pa.scalar(0.2, pa.float32())),
        ({"type": "boolean"}, True, "TRUE", "FALSE"),
        ({"type": "string"}, "007", "007 ", "7"),
        ({"type": "string", "format": "date"}, "2031-05-04", *map(datetime.datetime, [2031] * 2, [5, 4], [4, 5])),
        ({"type": "string", "format": "date"}, "2031-05-04", "2031-05-04 00:00:00", "2031-04-05 00:00:00"),
        ({"type": "string", "format": "date-time"}, "2031-05-04T10:00:00Z", "2031-05-04 12:00+02:00", "2031-05-04"),
        ({"type": "string", "format": "date"}, "2031-05-24", "24 May 2031", "25/05/2031"),
        ({"type": "number"}, 1480.5, "$1,480.50", "1.480,60 €"),
        ({"type": "boolean"}, False, "No", "Yes"),
        ({"type": "array", "items": {"type": "string"}}, ["a", "b"], '["a", "b"]', '["a"]'),
        ({"type": "array", "items": {"type": "integer"}}, [1, 2], [1, 2], [1, 2, 3]),
    ],
)
def test_a_gold_column_named_as_a_key_is_read_as_people_save_it(tmp_path, schema, answer, right, wrong):
    params = constrained(json={"type": "object", "properties": {"why": {"type": "string"}, "it": schema}})
    table = numbered(3) | {"it": pa.array([right, right, wrong])}
    out = write_output(tmp_path, table, [valid({"why": "so", "it": answer})] * 3, sampling_params=params)
    assert report(out, "it")[0]["fields"] == {"it": pytest.approx(2 / 3)}


@pytest.mark.parametrize("locale", [None, "en_GB"])
def test_typed_quotes_are_judged_by_value_and_gold_is_never_guessed(tmp_path, locale):
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date", "x-quote": True}}}
    spans = [{"path": "/day", "start": 3, "end": 15}]
    answer = valid({"day": "2031-04-03"}, spans=spans, generated_text='{"day": "3 April 2031"}')
    answer |= {"parsed": {"day": datetime.date(2031, 4, 3)}}
    table = {"text": ["On 3 April 2031."] * 2, "day": ["2031-04-03", "03/04/2031"]}
    out = write_output(tmp_path, table, [answer] * 2, sampling_params=constrained(json=schema, locale=locale))
    figures, page = report(out, "day")
    assert figures["accuracy"] == (1 if locale else 0.5)
    assert ["1, such as '03/04/2031'" in each for each in figures["warnings"]] == [True] * (not locale)
    assert ">3 April 2031</mark>" in page


def test_accuracy_against_the_share_kept_is_numpys(tmp_path):
    generator = np.random.default_rng(0)
    probabilities = generator.dirichlet([0.4] * 3, 400)
    gold = np.array([generator.choice(3, p=row) for row in probabilities])
    answers = [scored(dict(zip(LABELS, row.tolist(), strict=True))) for row in probabilities]
    answers[:7] = [not_valid("column 'text' is null", "error")] * 7
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == gold
    confidence[:7], is_right[:7] = 0, False
    table, params = numbered(400) | {"team": np.array(LABELS)[gold]}, constrained(choice=LABELS, score_choices=True)
    figures, _ = report(write_output(tmp_path, table, answers, sampling_params=params, shard_rows=90), "team")
    assert figures["accuracy"] == is_right.mean()
    assert len(figures["confidence"]) > 200
    for cut in figures["confidence"]:
        kept = confidence >= cut["threshold"]
        assert (cut["kept"], cut["accuracy"]) == (kept.mean(), is_right[kept].mean())
    pairs = zip(gold[7:], probabilities.argmax(1)[7:], strict=True)
    confused = Counter((LABELS[right], LABELS[given]) for right, given in pairs if right != given)
    assert {(each["gold"], each["answer"]): each["rows"] for each in figures["mistakes"]["answer"]} == confused


def test_a_gold_column_that_cannot_be_meant_is_explained(tmp_path):
    table = numbered(2) | {"label": [0, 1], "empty": ["", None]}
    out = write_output(tmp_path, table, [valid("no"), valid("yes")], sampling_params=constrained(choice=["yes", "no"]))
    with pytest.raises(ValueError, match="did you mean 'label'"):
        report(out, "lable")
    with pytest.raises(ValueError, match="'empty' has no value to compare"):
        report(out, "empty")
    assert "may spell them in another way, such as '0' for 'no'" in report(out, "label")[0]["warnings"][0]


def test_the_inputs_columns_may_have_the_names_of_added_ones(tmp_path):
    table = numbered(2) | {"valid": ["yes", "yes"], "a_confidence": [9.0, 9.0], "spans": [1, 2]}
    answers, params = [scored({"yes": 0.75, "no": 0.25})] * 2, constrained(choice=["yes", "no"], score_choices=True)
    figures, _ = report(write_output(tmp_path, table, answers, sampling_params=params, output_prefix="a_"), "valid")
    assert figures["confidence"] == [{"threshold": 0.75, "kept": 1, "accuracy": 1}]


def test_an_unfinished_or_damaged_output_says_so(tmp_path):
    out = write_output(tmp_path, numbered(6), [valid("a")] * 6, shard_rows=2)
    (out / "part-000000.parquet").write_bytes(b"PAR1")
    figures, page = report(out)
    assert (figures["rows"], figures["finished"]) == (4, False)
    assert "these figures are of 4 of its 6 rows" in page
    assert "part-000000.parquet is cut short and is left out" in page
    for part in out.glob("part-*"):
        part.unlink()
    assert report(out, "id")[0]["rows"] == 0


def test_a_changed_byte_is_never_counted(tmp_path):
    out = write_output(tmp_path, numbered(2), [valid("a" * 9)] * 2)
    part = out / "part-000000.parquet"
    part.write_bytes(part.read_bytes().replace(b"a" * 9, b"b" + b"a" * 8))
    with pytest.raises(rayform.StorageError, match=r"part-000000.*checksum"):
        report(out)


def test_an_empty_output(tmp_path):
    figures, _ = report(write_output(tmp_path, {"text": pa.array([], pa.string())}, []))
    assert (figures["rows"], figures["finished"]) == (0, True)


def test_an_output_of_the_first_release(tmp_path):
    figures, page = report(shutil.copytree(ROOT / "tests/releases/0.1/out", tmp_path / "out"))
    assert (figures["rows"], figures["samples"], figures["valid"]) == (4, 8, 6)
    assert "not finished" in page


def test_neither_figures_nor_sample_depend_on_shards_and_batches(tmp_path, monkeypatch):
    draw = random.Random(0)
    answers = [valid({"name": draw.choice("ABC"), "stars": draw.choice([None, 1, 2])}) for _ in range(100)]
    answers[::9] = [not_valid("no")] * 12
    table = numbered(100) | {"name": [draw.choice("AB") for _ in range(100)]}
    reports = []
    for shard_rows, batch_rows in ((100, 4096), (17, 3)):
        monkeypatch.setattr(reading, "BATCH_ROWS", batch_rows)
        arguments = {"sampling_params": constrained(json=VENUE), "shard_rows": shard_rows}
        figures, page = report(write_output(tmp_path / str(shard_rows), table, answers, **arguments), "name")
        counts = {name: field["values"] for name, field in figures["distributions"].items()}
        reports.append((figures["fields"], figures["causes"], counts, page.partition("<footer")[0]))
    assert reports[0] == reports[1]


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tallies, "MAX_DISTINCT", 100)
    monkeypatch.setattr(tallies, "MAX_BINS", 100)
    peaks = []
    for rows in (1000, 5000):
        answers = [valid({"name": f"name {row}", "stars": row}) for row in range(rows)]
        table, params = numbered(rows) | {"name": list(map(str, range(rows)))}, constrained(json=VENUE)
        out = write_output(tmp_path / str(rows), table, answers, sampling_params=params, shard_rows=500)
        tracemalloc.start()
        rayform.report(out, "name")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_quantiles_stay_close_once_values_are_rounded():
    numbers, spread = np.random.default_rng(0).lognormal(3, 2, 50_000) - 5, tallies.Spread()
    for batch in np.split(numbers, 10):
        spread.add(batch)
    assert len(spread.values) <= tallies.MAX_BINS
    assert (spread.min, spread.max, spread.mean) == pytest.approx((numbers.min(), numbers.max(), numbers.mean()))
    assert [spread.quantile(0.5), spread.quantile(0.95)] == pytest.approx(np.quantile(numbers, [0.5, 0.95]), rel=0.01)


def test_conflicts_between_chunks_are_counted(tmp_path):
    conflict = {"path": "/a", "candidates": ["1", "2"]}
    answers = [valid({"a": 1}, conflicts=[conflict] * count) for count in (2, 0, 1)]
    params = constrained(json={"type": "object"})
    out = write_output(tmp_path, {"text": list("abc")}, answers, sampling_params=params, chunk_tokens=8)
    assert report(out)[0]["conflicts"] == 3
