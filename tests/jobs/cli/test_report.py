"""`rayform report` on the command line."""

import json
import subprocess
import sys
from unittest import mock

import pyarrow.parquet as pq
import pytest

from tests.jobs.report.support import constrained, not_valid, valid, write_output
from tests.jobs.support import numbered

pytestmark = pytest.mark.usefixtures("out")


@pytest.fixture
def out(tmp_path):
    answers = [valid("yes"), valid("no"), valid("no"), not_valid("a bell: \a", "error")]
    table = numbered(4) | {"even": ["yes", "no", "yes", "no"]}
    return write_output(tmp_path, table, answers, sampling_params=constrained(choice=["yes", "no"]))


def test_it_writes_the_page_and_prints_the_figures(rayform, out):
    status, printed, err = rayform("report out --gold-column even")
    assert (status, err) == (0, "")
    assert printed.splitlines()[:2] == ["4 rows: 3 valid, 1 failed", r"  1 like: a bell: \u0007"]
    assert printed.splitlines()[-7:] == [
        "Accuracy: 50% (2 of 4), 95% interval 15% to 85%",
        "Baseline: 50% (always no), 95% interval 15% to 85%",
        mock.ANY,
        "       precision  recall      F1     gold",
        "  no         50%     50%     50%        2",
        "  yes       100%     50%   66.7%        2",
        "Report: out/_report.html",
    ]
    assert "Is 2 an even number?" in (out / "_report.html").read_text(encoding="utf-8")
    assert pq.read_table(out).num_rows == 4


def test_json_is_all_that_it_prints_and_it_loads_no_model(out):
    script = "import sys; from rayform.jobs.cli.main import main; main(); print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, "report", out, "--gold-column", "even", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout).items() >= {"rows": 4, "valid": 3, "accuracy": 0.5, "fields": {}}.items()
    assert {"ray", "torch", "transformers"}.isdisjoint(done.stderr.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lost", "is empty or does not exist"),
        (".", "it has no _manifest.json"),
        ("out/part-000000.parquet", "is a file; give the folder"),
        ("out --against lost", "is empty or does not exist"),
        ("out --step topic", "no step is named 'topic'"),
        ("out --precision 95", "at most 1, such as 0.95"),
        ("out --gold-column even --recall 0.9", "score_choices"),
        ("out --gold-column evn", "did you mean 'even'"),
    ],
)
def test_a_mistake_gets_one_line(rayform, arguments, message):
    status, printed, err = rayform(f"report {arguments}")
    assert (status, printed, len(err.splitlines())) == (2, "", 1)
    assert message in err
