"""The metrics, thresholds and the paired test, against scikit-learn and scipy."""

import json

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from sklearn import metrics as reference
from sklearn.preprocessing import MultiLabelBinarizer

from rayform.jobs.report import metrics
from tests.jobs.report.support import constrained, not_valid, report, scored, valid, write_output
from tests.jobs.support import numbered


def assert_labels_equal(figures, gold, given, labels, names=None):
    columns = reference.precision_recall_fscore_support(gold, given, labels=labels, zero_division=0)
    assert figures["labels"].keys() == set(names or labels)
    for name, *row in zip(names or labels, *columns, strict=True):
        assert list(figures["labels"][name].values()) == pytest.approx(row)
    assert figures["macro_f1"] == pytest.approx(columns[2].mean())
    assert all(low <= figures[name] <= high and low < high for name, (low, high) in figures["intervals"].items())


@pytest.mark.parametrize("count", [2, 5, 77])
def test_label_metrics_are_scikit_learns(tmp_path, count):
    generator, labels = np.random.default_rng(count), [f"label {number}" for number in range(count)]
    gold = generator.choice(labels, 300, p=generator.dirichlet([0.7] * count))
    given = np.where(generator.random(300) < 0.6, gold, generator.choice(labels, 300))
    given[::17] = "failed"
    answers = [not_valid("no") if each == "failed" else valid(str(each)) for each in given]
    arguments = {"sampling_params": constrained(choice=labels), "shard_rows": 70}
    figures, _ = report(write_output(tmp_path, numbered(300) | {"gold": gold}, answers, **arguments), "gold")
    assert_labels_equal(figures, gold, given, sorted({*gold, *given} - {"failed"}))
    assert figures["baseline"] == np.unique(gold, return_counts=True)[1].max() / 300
    wilson = stats.binomtest(int((gold == given).sum()), 300).proportion_ci(method="wilson")
    assert figures["intervals"]["accuracy"] == pytest.approx(list(wilson))


@pytest.mark.parametrize(
    ("constraint", "answers", "golds", "names"),
    [
        ({"json": {"type": "boolean"}}, ["true", "false"], ["TRUE", " no"], ["true", "false"]),
        ({"json": {"type": "boolean"}}, ["true", "false"], [1, 0], ["true", "false"]),
        ({"choice": ["True", "False"]}, ["True", "False"], [True, False], ["true", "false"]),
        ({"json": {"enum": [1, 2]}}, ["1", "2"], ["1.0", "2.00"], ["1", "2"]),
        ({"choice": ["1", "2"]}, ["1", "2"], [1.0, 2.0], ["1", "2"]),
        ({"choice": ["a", "b"]}, ["a", "b"], ["a ", " b"], ["a", "b"]),
    ],
)
def test_a_label_is_one_label_in_right_wrong_and_failed_rows(tmp_path, constraint, answers, golds, names):
    gold, given = [0, 0, 0, 1, 1, 1, 1], [0, 1, 2, 1, 1, 0, 2]
    rows = [not_valid("no") if each == 2 else valid(answers[each]) for each in given]
    table = numbered(7) | {"gold": [golds[each] for each in gold]}
    figures, _ = report(write_output(tmp_path, table, rows, sampling_params=constrained(**constraint)), "gold")
    assert_labels_equal(figures, gold, given, [0, 1], names)


def test_arrays_are_scored_by_item_in_any_order(tmp_path):
    generator, tags = np.random.default_rng(0), list("abcdef")
    gold, given = ([generator.permutation(tags)[:size].tolist() for size in generator.integers(0, 4, 90)] for _ in "12")
    answers = [valid({"why": "so", "tags": each}) for each in given]
    answers[0], given[0] = not_valid("no"), []
    schema = {"properties": {"why": {"type": "string"}, "tags": {"type": "array", "items": {"enum": tags}}}}
    table, params = numbered(90) | {"tags": list(map(json.dumps, gold))}, constrained(json=schema | {"type": "object"})
    figures, page = report(write_output(tmp_path, table, answers, sampling_params=params), "tags")
    gold, given = (MultiLabelBinarizer(classes=tags).fit_transform(each) for each in (gold, given))
    micro = reference.precision_recall_fscore_support(gold, given, average="micro")[:3]
    for each in (figures, figures["field_metrics"]["tags"]):
        assert (each["precision"], each["recall"], each["f1"]) == pytest.approx(micro)
        assert_labels_equal(each, gold, given, range(6), tags)
    assert "Precision by item" in page


def test_an_item_counts_as_often_as_both_arrays_have_it(tmp_path):
    item = {"type": "object", "properties": {"name": {"type": "string"}, "price": {"type": "number"}}}
    tea, pie = {"name": "tea", "price": 2}, {"name": "pie"}
    table = numbered(1) | {"gold": [[pie | {"price": None}, {"price": 2.0, "name": "tea"}]]}
    params = constrained(json={"type": "array", "items": item})
    figures, _ = report(write_output(tmp_path, table, [valid([tea, tea, pie])], sampling_params=params), "gold")
    assert (figures["precision"], figures["recall"]) == (2 / 3, 1)


def test_the_interval_of_macro_f1_covers_the_truth(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 60)
    generator, names = np.random.default_rng(0), np.array(list("abc"))

    def draw(rows):
        gold = generator.choice(names, rows, p=[0.7, 0.2, 0.1])
        return gold, np.where(generator.random(rows) < 0.7, gold, generator.choice(names, rows))

    truth, covered = reference.f1_score(*draw(50_000), average="macro"), 0
    for _ in range(100):
        (gold, given), counts = draw(150), metrics.LabelCounts()
        for tally, labels in ((counts.gold, gold), (counts.answered, given), (counts.right, gold[gold == given])):
            tally.add(labels)
        mistakes = {(a, b): int(((gold == a) & (given == b)).sum()) for a in names for b in names if a != b}
        _, low, high = counts.macro_f1(mistakes, 1)
        covered += low <= truth <= high
        assert high - low < 0.3
    assert covered >= 88


def test_precision_against_recall_is_scikit_learns(tmp_path):
    generator = np.random.default_rng(0)
    is_spam = generator.random(300) < 0.2
    scores = np.round(1 / (1 + np.exp(-generator.normal(2.0 * is_spam, 1))), 3)
    answers = [scored({"spam": score, "ham": 1 - score}) for score in scores.tolist()]
    table = numbered(300) | {"gold": np.where(is_spam, "spam", "ham")}
    params = constrained(choice=["spam", "ham"], score_choices=True)
    out = write_output(tmp_path, table, answers, sampling_params=params, shard_rows=110)
    spam = report(out, "gold", precision=0.7, recall=0.9)[0]["thresholds"]["spam"]
    precision, recall, thresholds = reference.precision_recall_curve(is_spam, scores)
    assert len(spam["curve"]) > 40
    for point in spam["curve"]:
        at = thresholds.tolist().index(point["threshold"])
        assert (point["precision"], point["recall"]) == pytest.approx((precision[at], recall[at]))
    assert spam["for_precision"]["0.7"]["recall"] == pytest.approx(recall[precision >= 0.7].max())
    assert spam["for_recall"]["0.9"]["precision"] == pytest.approx(precision[recall >= 0.9].max())


@pytest.mark.parametrize(("ham", "spam"), [(0.9997, 0.99998), (2e-6, 3e-5)])
def test_a_threshold_separates_labels_that_are_ranked_right_but_biased(tmp_path, ham, spam):
    answers = [scored({"True": score, "False": 1 - score}) for score in [ham] * 5 + [spam] * 3] + [not_valid("no")]
    table = numbered(9) | {"gold": pa.array([False] * 5 + [True] * 4)}
    params = constrained(choice=["True", "False"], score_choices=True)
    figures, page = report(write_output(tmp_path, table, answers, sampling_params=params), "gold")
    found = figures["thresholds"]["true"]
    assert found["for_precision"]["0.99"] == {"threshold": spam, "precision": 1, "recall": 0.75, "rows": 3}
    assert found["for_recall"]["0.8"] is None
    assert f"<b>{spam:.5f}</b>" in page


@pytest.mark.parametrize(("keys", "names"), [(["true", "false"], ["true", "false"]), (["1.0", "2.5"], ["1", "2.5"])])
def test_scores_are_matched_with_typed_labels_by_value(keys, names):
    parsed = list(map(json.loads, keys))
    scores = [list(zip(keys, pair, strict=True)) for pair in ((0.9, 0.1), (0.4, 0.6))]
    table = {"gold": keys, "row_index": [0, 1], "generated_text": keys, "parsed": parsed, "valid": [True] * 2}
    table |= {"error": [None] * 2, "probabilities": pa.array(scores, pa.map_(pa.string(), pa.float64()))}
    figures, _ = report(pa.table(table | {"confidence": [0.9, 0.6]}), "gold", recall=1)
    found = {name: each["for_recall"]["1"]["threshold"] for name, each in figures["thresholds"].items()}
    assert found == dict(zip(names, [0.9, 0.6], strict=True))


def test_the_paired_test_is_scipys():
    generator = np.random.default_rng(0)
    cases = [(1, 0), (0, 9), (5, 5), (2000, 0), (250_000, 251_000), *generator.integers(1, 60, (100, 2)).tolist()]
    for fixed, broken in cases:
        expected = stats.binomtest(fixed, fixed + broken).pvalue
        assert metrics.paired_p_value(fixed, broken) == pytest.approx(expected, rel=1e-7)
    assert metrics.paired_p_value(0, 0) == 1
