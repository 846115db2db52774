"""The manual's code blocks run, page by page, and its links lead somewhere."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import click
import pandas as pd
import pytest

from rayform.jobs.cli.main import main, rayform
from rayform.params.config import EngineConfig
from tests.actors.engine.lora.support import save_adapter
from tests.jobs.support import png
from tests.support.manual import BLOCKS, MODEL, PAGES, commands, file_name, tickets
from tests.support.quiet import ROOT

ENGINE_ARGUMENTS = {"enable_lora": True, "max_loras": 2}
PAGES_RUN_ELSEWHERE = {
    "recipes.md",  # tests/test_recipes.py
    "report.md",  # tests/test_recipes.py
    "architecture.md",  # tests/actors/engine/models/test_families.py
}
BLOCKS_RUN_ELSEWHERE = (
    "rayform run examples/invoices/job.yaml",  # The README repeats the tutorial.
    "python examples/receipts/draw.py",  # tests/test_examples.py
)


def needs_more(text):
    """Tell whether a block is marked as needing what the tests lack, as in `# Needs a GPU.`"""
    return text.startswith("# Needs ")


def is_excerpt(text):
    return (file_name(text) or "").startswith("examples/")


def runs_here(language, text):
    is_code = language in ("sh", "python", "yaml") and not text.startswith(("make ", *BLOCKS_RUN_ELSEWHERE))
    return is_code and not needs_more(text) and not is_excerpt(text)


RUNNABLE = {
    page: runnable
    for page, blocks in BLOCKS.items()
    if page not in PAGES_RUN_ELSEWHERE and (runnable := [block for block in blocks if runs_here(*block)])
}
ALL_BLOCKS = [block for blocks in BLOCKS.values() for block in blocks]


@pytest.fixture
def files(tmp_path):
    """Write the files that the manual's readers are taken to have."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    rows = tickets()[:2]
    rows.to_csv(tmp_path / "reviews.csv", index=False)
    for name in ("reviews.parquet", "tickets.parquet"):
        rows.to_parquet(tmp_path / name, index=False)
    pd.DataFrame({"scan": [png("white")]}).to_parquet(tmp_path / "scans.parquet")
    (tmp_path / "contracts").mkdir()
    (tmp_path / "contracts/lease.txt").write_text("Ann lets her boat to Bob under the law of Ohio.")
    (tmp_path / "requests.jsonl").write_text(dict(BLOCKS["run-batch.md"])["json"])
    job = {"model": MODEL, "input": "reviews.csv", "prompt": "{text}"}
    job["sampling_params"] = {"structured_outputs": {"choice": ["good", "bad"]}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    for name in ("tickets", "reviews"):
        save_adapter(tmp_path / "adapters" / name, {"model.layers.0.self_attn.q_proj": (576, 576)}, size=0.01)


@pytest.mark.parametrize("page", [page for page in RUNNABLE if page != "tutorial.md"])
def test_a_page_runs_and_its_jobs_succeed(page, follow, files, tmp_path):
    follow(RUNNABLE[page])
    shell = "".join(text for language, text in RUNNABLE[page] if language == "sh")
    for language, text in RUNNABLE[page]:
        if language == "yaml" and file_name(text) not in shell:
            main(["check", file_name(text)])
    outputs = [manifest.parent for manifest in tmp_path.rglob("_manifest.json")]
    assert [output for output in outputs if not (output / "_SUCCESS").exists()] == []


def test_the_tutorial_ends_in_a_right_spreadsheet(follow, files):
    report = follow(RUNNABLE["tutorial.md"])["report"]
    assert (report["accuracy"], report["gold_rows"]) == (1, 2)
    assert Path("out/invoices/_report.html").exists()
    sheet = pd.read_excel("invoices.xlsx", index_col="path", engine="openpyxl")
    assert list(sheet["valid"]) == [True] * 6
    first = sheet.loc["brightwater.pdf", ["parsed.number", "parsed.date", "parsed.total"]]
    assert list(first) == ["BJ-20417", datetime(2031, 3, 14), 1494]


def test_the_readmes_commands_are_the_tutorials():
    tutorial = [words for language, text in RUNNABLE["tutorial.md"] if language == "sh" for words in commands(text)]
    assert [words for words in commands(BLOCKS["README.md"][0][1]) if words not in tutorial] == []


def test_every_block_has_a_known_language():
    """A block in another language would escape these tests."""
    assert {language for language, _ in ALL_BLOCKS} <= {"sh", "python", "yaml", "json", "text"}


def test_excerpts_match_their_files():
    for text in (text for _, text in ALL_BLOCKS if is_excerpt(text)):
        lines = iter((ROOT / file_name(text)).read_text(encoding="utf-8").splitlines())
        assert [line for line in text.splitlines()[1:] if line not in lines] == []


def test_make_has_the_targets():
    targets = set(re.findall(r"^make ([\w-]+)", "".join(text for _, text in ALL_BLOCKS), re.M))
    assert targets and targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_blocks_that_cannot_run_here_have_valid_arguments():
    for language, text in (block for block in ALL_BLOCKS if needs_more(block[1])):
        if language == "python":
            exec(text, {"LLM": EngineConfig.from_arguments})
            continue
        for words in (words for words in commands(text) if "rayform" in words):
            name, *arguments = words[words.index("rayform") + 1 :]
            rayform.commands[name].make_context(name, arguments, parent=click.Context(rayform))


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_reference_has_every_public_name():
    import rayform as package

    documented = re.findall(r"^::: rayform\.(\w+)$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M)
    assert sorted(documented) == sorted(package.__all__)
