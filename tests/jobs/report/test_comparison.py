"""Two runs side by side."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats

from tests.jobs.report.support import constrained, not_valid, report, valid, write_output
from tests.jobs.report.test_page import MARKUP, Page
from tests.jobs.support import numbered

LABELS = ["a", "b", "c"]


def run(folder, table, given, **arguments):
    answers = [not_valid("no") if each == "failed" else valid(str(each)) for each in given]
    return write_output(folder, table, answers, sampling_params=constrained(choice=LABELS), **arguments)


def test_fixed_and_broken_among_the_rows_that_both_have(tmp_path):
    generator = np.random.default_rng(0)
    gold = generator.choice(LABELS, 300)
    was, now = (
        np.where(generator.random(300) < p, gold, generator.choice([*LABELS, "failed"], 300)) for p in (0.3, 0.7)
    )
    old = run(tmp_path / "old", numbered(300), was, sample_rows=200, shard_rows=33)
    new = run(tmp_path / "new", numbered(300) | {"gold": gold}, now, limit=250, shard_rows=70, system=MARKUP)
    figures, html = report(new, "gold", against=old)
    both = [row for row in pq.read_table(old)["row_index"].to_pylist() if row < 250]
    gold, was, now = gold[both], was[both], now[both]
    fixed, broken = int(((now == gold) & (was != gold)).sum()), int(((now != gold) & (was == gold)).sum())
    assert (figures["compared_rows"], figures["changed"]) == (len(both), (was != now).sum())
    assert (figures["fixed"], figures["broken"]) == (fixed, broken)
    assert figures["p_value"] == pytest.approx(stats.binomtest(fixed, fixed + broken).pvalue)
    details = figures["comparison"]
    assert (details["old"]["accuracy"], details["new"]["accuracy"]) == ((was == gold).mean(), (now == gold).mean())
    assert details["interval"][0] < (now == gold).mean() - (was == gold).mean() < details["interval"][1]
    assert details["settings"].keys() == {"system", "limit", "sample_rows"}
    assert "The new run is better" in html
    assert html.count("Before: ") == 30
    assert MARKUP in Page(html).text and Page(html).find("script") == []
    plain, _ = report(new, against=old)
    assert plain["changed"] == figures["changed"] and "fixed" not in plain


def test_each_field_has_its_own_flips(tmp_path):
    schema = {"type": "object", "properties": {"city": {"type": "string"}, "stars": {"type": "number"}}}
    table = numbered(2) | {"gold": [{"city": "Cork", "stars": 3}] * 2}
    answers = {
        "old": [valid({"city": "Cork", "stars": 2}), valid('{"city":"Cork","stars":3.0}')],
        "new": [valid({"city": "Bath", "stars": 3}), valid({"city": "Cork", "stars": 3})],
    }
    old, new = (
        write_output(tmp_path / name, table, rows, sampling_params=constrained(json=schema))
        for name, rows in answers.items()
    )
    figures, _ = report(new, "gold", against=old)
    assert (figures["changed"], figures["fixed"], figures["broken"], figures["p_value"]) == (1, 0, 0, 1)
    flips = {name: (each["fixed"], each["broken"]) for name, each in figures["comparison"]["fields"].items()}
    assert flips == {"city": (0, 1), "stars": (1, 0)}


def test_other_rows_at_the_same_index_are_not_compared(tmp_path):
    old = run(tmp_path / "old", {"text": ["x", "y", "z"]}, "aaa")
    figures, _ = report(run(tmp_path / "new", {"text": ["x", "z", "y"]}, "abb"), against=old)
    assert (figures["compared_rows"], figures["changed"]) == (1, 0)
    assert figures["warnings"] == ["The comparison leaves out 2 rows whose input differs between the two runs."]
    with pytest.raises(ValueError, match="no row in common: their 'text' differs"):
        report(run(tmp_path / "other", {"text": ["p", "q"]}, "aa"), against=old)
