"""The classifier and the test behind a student's promise, on made-up data."""

import itertools
import math
import re
import zlib
from collections import Counter

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from rayform.jobs.student.classifier import INVERSE_PENALTY, Classifier
from rayform.jobs.student.guarantee import Guarantee, RecallTest
from rayform.jobs.student.ngrams import ngram_counts
from rayform.jobs.student.teaching import allowed_errors, sure_labels, teach

NAMES = ["common", "usual", "rare"]


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


class Rows:
    """Overlapping clouds of points. The model fails on a share of the rows, which nothing in them foretells."""

    label_names = NAMES

    def __init__(self, seed, size=3000, spread=0.45, failing=0.0, capacity=None):
        random = np.random.default_rng(seed)
        self.gold = random.choice(3, size, p=[0.5, 0.45, 0.05])
        self.points = (np.eye(3, 6)[self.gold] + random.normal(0, spread, (size, 6))).astype(np.float32)
        self.gold[random.random(size) < failing] = 3
        self.size, self.capacity, self.asked = size, capacity or size, np.zeros(size, int)

    def load(self, positions):
        return positions

    def features(self, positions):
        return self.points[positions]

    def labels(self, positions):
        self.asked[positions] += 1
        return self.gold[positions]


def outcome(rows, classifier, seed, **recall):
    """Return the guarantee, and for each row whether the student answered it and whether it agrees with the model."""
    guarantee = Guarantee(step="s", min_agreement=0.95, recall={name: RecallTest(r) for name, r in recall.items()})
    classifier, labels = teach(rows, guarantee, classifier, [seed]), np.full(rows.size, -1)
    if not guarantee.unused_because:
        labels = sure_labels(classifier.log_probabilities(rows.points), guarantee, NAMES)
    assert rows.asked.max() <= 1
    by_student = (labels >= 0) & (rows.asked == 0)
    return guarantee, by_student, ~by_student | (labels == rows.gold)


@pytest.fixture(scope="module")
def trained():
    rows = Rows(0, 300)
    return Classifier.fit(rows.points, rows.gold, 4)


@pytest.mark.parametrize(
    ("arguments", "recall"),
    [({}, {}), ({"spread": 0.7}, {}), ({"failing": 0.04}, {}), ({"capacity": 700}, {}), ({}, {"rare": 0.9})],
    ids=["append", "drift", "failures", "more rows than are held", "recall"],
)
def test_the_promises_fail_in_no_more_than_one_run_in_twenty(trained, arguments, recall):
    failures, shares = 0, []
    for seed in range(100):
        rows = Rows(seed + 1, **arguments)
        _, by_student, agrees = outcome(rows, trained, seed, **recall)
        failures += agrees.mean() < 0.95 or (bool(recall) and agrees[rows.gold == 2].mean() < 0.9)
        shares.append(by_student.mean())
    assert failures <= 9  # A rate of 5% gives more than this in 3% of all sets of seeds.
    assert np.mean(shares) > 0.15
    assert (trained.log_probabilities(rows.points).argmax(1) == rows.gold).mean() < 0.93  # It needs its threshold.


def test_a_first_run_trains_and_names_the_label_that_is_too_rare():
    guarantee, by_student, agrees = outcome(Rows(1), None, 0)
    assert (guarantee.training_rows, guarantee.test_rows, guarantee.rare_labels) == (450, 274, ["rare"])
    assert by_student.mean() > 0.5
    assert agrees.mean() >= 0.95
    assert 'min_recall={"rare": 0.9}' in "".join(guarantee.lines())


@pytest.mark.parametrize("errors", range(3, 13))
def test_no_way_to_place_the_errors_breaks_the_promise_more_often_than_the_risk(errors):
    """Every possible test of 6 of 16 rows, of which the first `errors` are wrong, in order of confidence."""
    allowed, broken = allowed_errors(0.6, 0.2, 6, 16), 0
    assert allowed >= 1
    for test in itertools.combinations(range(16), 6):
        seen = [row for row in test if row < errors]
        answered = range(seen[allowed] if len(seen) > allowed else errors)
        broken += len(set(answered) - set(test)) > 0.4 * 16
    assert broken <= 0.2 * math.comb(16, 6)


def test_an_unknown_number_of_rows_allows_no_more_errors_than_any_known_one():
    for promise, tested, count in itertools.product((0.5, 0.9, 0.99), (30, 300, 900), (1000, 1019, 10**7)):
        assert allowed_errors(promise, 0.05, tested) <= allowed_errors(promise, 0.05, tested, count)


@pytest.mark.parametrize(
    ("rows", "recall", "reason"),
    [
        (Rows(0, 300), {}, r"there are too few rows \(300\)"),
        (Rows(0, failing=1), {}, "only 0 test rows got a valid answer"),
        (Rows(0, 800), {"rare": 0.99}, r"\d+ of 550 test rows had the label 'rare', too few"),
    ],
)
def test_the_model_answers_every_row_where_no_test_can_pass(rows, recall, reason):
    guarantee, by_student, _ = outcome(rows, None, 0, **recall)
    assert re.match(reason, guarantee.unused_because)
    assert not by_student.any()


def test_ngrams_are_counted_as_a_plain_loop_counts_them():
    texts = ["No, no NO!", "", "é", "支払い が できない", "a b a b a"]
    for text, row in zip(texts, ngram_counts(texts), strict=True):
        words = re.findall(r"\w+|[^\w\s]", text.casefold())
        line = f" {' '.join(words)} "
        grams = [tuple(words[at : at + size]) for size in (1, 2) for at in range(len(words) - size + 1)]
        grams += [line[at : at + size] for size in (3, 4) for at in range(len(line) - size + 1)]
        assert sorted(row.data) == sorted(Counter(grams).values())
        assert (ngram_counts([text]).indices == row.indices).all()


def test_a_word_keeps_the_hash_that_stored_students_have():
    assert (zlib.crc32(b"card") * 0x9E3779B97F4A7C15) % 2**64 >> 34 in ngram_counts(["Card"]).indices


@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2]])
def test_the_classifier_is_a_logistic_regression_and_survives_storage(labels):
    rows = Rows(0, 400, spread=0.8)
    points, gold = rows.points[np.isin(rows.gold, labels)], rows.gold[np.isin(rows.gold, labels)]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    classifier = Classifier.from_bytes(Classifier.fit(points, gold, 4).to_bytes())
    expected = LogisticRegression(C=INVERSE_PENALTY).fit(points, gold).predict_proba(points)
    assert np.abs(np.exp(classifier.log_probabilities(points))[:, labels] - expected).mean() < 0.02
