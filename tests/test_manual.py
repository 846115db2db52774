"""The manual's examples run, and its links lead somewhere."""

import re

import pyarrow.parquet as pq
import pytest

from rayform.params.config import EngineConfig
from tests.support.manual import PAGES, PYTHON_EXAMPLES, code_blocks
from tests.support.quiet import ROOT


@pytest.mark.parametrize(("page", "block"), PYTHON_EXAMPLES, ids=[page for page, _ in PYTHON_EXAMPLES])
def test_python_examples(page, block, follow, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # With no GPU, all that can be checked of that page's examples is their arguments.
    follow([block], **{"LLM": EngineConfig.from_arguments} if page == "gpus.md" else {})


def test_the_command_that_runs_a_job(follow, tmp_path):
    blocks = code_blocks((ROOT / "README.md").read_text(encoding="utf-8"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    follow([block for block in blocks if block[1].startswith("rayform run ")][:1])
    table = pq.read_table(tmp_path / "out/venues")
    assert table["valid"].to_pylist() == [True] * 12
    assert [field.name for field in table.schema.field("parsed").type] == ["name", "kind", "cuisine", "city"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
