"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from rayform.params.config import EngineConfig

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(page.name, block) for page in PAGES for block in pattern.findall(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize(("page", "code"), blocks("python"), ids=lambda text: text if text.endswith(".md") else "")
def test_python_examples(page, code, private_ray, monkeypatch):
    monkeypatch.chdir(ROOT)
    # With no GPU, all that can be checked of that page's examples is their arguments.
    exec(code, {"__name__": "__main__"} | ({"LLM": EngineConfig.from_arguments} if page == "gpus.md" else {}))


def test_the_command_that_runs_a_job(tmp_path):
    [command] = [block for page, block in blocks("sh") if page == "README.md" and block.startswith("rayform run ")]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    subprocess.run(shlex.split(command.replace("\\\n", "")), cwd=tmp_path, check=True)
    table = pq.read_table(tmp_path / "out/venues")
    assert table["valid"].to_pylist() == [True] * 12
    assert [field.name for field in table.schema.field("parsed").type] == ["name", "kind", "cuisine", "city"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
