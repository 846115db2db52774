"""docs/recipes.md, block by block. All its jobs run on one engine of its smaller model, so that it loads only once."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from rayform.jobs.cli.main import main
from tests.support.manual import BLOCKS, RECIPES, tickets


@pytest.fixture(autouse=True)
def _tickets(tmp_path):
    tickets().to_csv(tmp_path / "tickets.csv", index=False)


def test_label_a_table(follow, capsys):
    follow(RECIPES["Label a table"])
    first, second, whole = (pd.read_parquet(f"out/{name}") for name in ("try-1", "try-2", "triage"))
    assert len(first) == 200 < len(whole)
    assert list(first["row_index"]) == list(second["row_index"]) != list(range(200))
    before, after = (int((rows["parsed"] == rows["team"]).sum()) for rows in (first, second))
    assert before < after
    assert re.findall(r"Accuracy: \S+ \((\d+) of 200\)", capsys.readouterr().out) == [str(before), str(after)]
    assert "Where to draw the line" in Path("out/try-2/_report.html").read_text(encoding="utf-8")

    report = follow(BLOCKS["report.md"])["report"]  # That page's commands read this recipe's outputs.
    assert report["fixed"] - report["broken"] == after - before
    assert list(pd.read_excel("tickets.xlsx", engine="openpyxl")["parsed"]) == list(second["parsed"])


def test_run_new_files_every_night(follow):
    Path("inbox").mkdir()
    for night, name in enumerate(["monday", "friday"]):
        tickets()[3 * night : 3 * night + 3].to_parquet(f"inbox/{name}.parquet", index=False)
        variables = follow(RECIPES["Run new files every night"])
        assert variables["summary"]["valid"] == 3 * night + 3
    assert list(pd.read_parquet("out/nightly")["id"]) == list(range(6))
    assert "over <bdi>2 files" in Path("out/nightly/_report.html").read_text(encoding="utf-8")


def test_retry_the_rows_that_were_cut_off(follow, capsys):
    *run, retry = RECIPES["Retry the rows that were cut off"]
    follow(run)
    before = pd.read_parquet("out/products")
    follow([retry])
    after = pd.read_parquet("out/products")
    assert set(before["finish_reason"]) == {"stop", "length"}
    assert after["valid"].all()
    assert after["generated_text"][before["valid"]].equals(before["generated_text"][before["valid"]])
    capsys.readouterr()
    main(["report", "out/products", "--json"])
    assert json.loads(capsys.readouterr().out)["valid"] == len(before)
    assert "of max_tokens, which is 64" in Path("out/products/_report.html").read_text(encoding="utf-8")


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text(encoding="utf-8")
    assert [title for title in RECIPES if f'RECIPES["{title}"]' not in source] == []
