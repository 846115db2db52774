"""The report on a job with several steps, against counts made from its rows."""

from collections import Counter

import pandas as pd
import pyarrow.parquet as pq
import pytest

import rayform
from rayform.jobs.api.frames import frame_of
from rayform.jobs.runner import runner
from tests.jobs.report.support import report
from tests.jobs.report.test_page import Page
from tests.jobs.report.test_tables import KINDS
from tests.jobs.runner.support import in_this_process
from tests.jobs.steps.test_named_steps import STEPS, TOPICS, Model
from tests.jobs.support import plan, write_input

TABLE = {"text": [f"ticket {row}" for row in range(60)], "team": TOPICS * 30}


def run(folder, **arguments):
    write_input(folder, TABLE)
    job = plan(folder, shard_rows=25, output_prefix="x_", **arguments)
    small, large = Model("small", failing=0.1), Model("large")
    clients = {name: large if task.engine.model == "large" else small for name, task in job.tasks.tasks.items()}
    runner.run(job, use_tqdm=False, client=clients, pool=in_this_process)
    return folder / "out"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return run(tmp_path_factory.mktemp("steps"), steps=STEPS)


@pytest.fixture(scope="module")
def rows(out):
    return pq.read_table(out).to_pylist()


def test_without_a_step_it_shows_each_outcome_and_who_answered(out, rows):
    figures, html = report(out)
    assert (figures["rows"], figures["valid"]) == (60, sum(row["x_valid"] for row in rows))
    assert (figures["finished"], list(figures["steps"])) == (True, ["topic", "refund"])
    for name, step in figures["steps"].items():
        infos = [row[f"x_{name}_info"] for row in rows if row[f"x_{name}_info"]]
        assert (step["rows"], step["valid"]) == (len(infos), sum(info["valid"] for info in infos))
        assert step["answered_by"] == Counter(info["answered_by"] for info in infos)
    page = Page(html)
    assert "answered by second_opinion" in page.text
    ids = [each["id"] for each in page.elements if "id" in each]
    assert len(ids) == len(set(ids)) and {each["href"][1:] for each in page.find("a")} <= set(ids)
    assert "Step refund" in str(rayform.report(out))


def test_a_step_is_judged_on_the_rows_that_it_answered(out, rows):
    def accuracy(among):
        return sum(row["x_topic"] == row["team"] for row in among) / len(among)

    second = [row for row in rows if row["x_topic_info"]["answered_by"] == "second_opinion"]
    figures, _ = report(out, "team", step="topic")
    assert (figures["accuracy"], figures["accuracy_by"]["second_opinion"]) == (accuracy(rows), accuracy(second))
    assert figures["thresholds"].keys() == set(TOPICS)
    figures, _ = report(out, "team", step="second_opinion")
    assert (figures["rows"], figures["accuracy"], figures["finished"]) == (len(second), accuracy(second), True)
    with pytest.raises(rayform.InputError, match=r"set step \(--step\) .*: topic, refund"):
        report(out, "team")


def test_a_step_against_a_job_with_one_prompt(out, rows, tmp_path):
    old = run(tmp_path, **STEPS["topic"])
    figures, _ = report(out, "team", step="topic", against=old)
    before = pq.read_table(old)["x_parsed"].to_pylist()
    assert figures["changed"] == sum(row["x_topic"] != was for row, was in zip(rows, before, strict=True)) > 0
    assert figures["comparison"]["settings"]["second_opinion: model"] == {"old": None, "new": "large"}
    assert [step["changed"] for step in report(out, against=out)[0]["steps"].values()] == [0, 0]


@pytest.mark.parametrize("kind", [*KINDS, "read_parquet"])
def test_a_table_with_steps(out, kind):
    answers = pq.read_table(out).drop_columns(list(TABLE))
    frame = frame_of(KINDS[kind](TABLE)).beside(range(60), answers) if kind in KINDS else pd.read_parquet(out)
    for options in ({"step": "refund"}, {"step": "topic", "gold_column": "team"}):
        ours, theirs = (report(each, **options)[0] for each in (frame, out))
        names = ("rows", "valid", "answered_by", "labels", "thresholds")
        assert [ours.get(name) for name in names] == [theirs.get(name) for name in names]
