"""The first promise, by example: the programs in the manual of each release still run.

A release's manual.md has its code blocks, and 0.2/files the files that they name. A program that today's manual has
too is left to that manual's tests.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from rayform.params.config import EngineConfig
from tests.actors.engine.lora.support import save_adapter
from tests.jobs.support import png
from tests.support.manual import BLOCKS, sections, tickets

RELEASES = Path(__file__).parent
ENGINE_ARGUMENTS = {"enable_lora": True, "max_loras": 2}
PROGRAMS = {
    f"{path.parent.name} {title}": blocks
    for path in sorted(RELEASES.glob("*/manual.md"))
    for title, blocks in sections(path).items()
    if not any(set(blocks) <= set(page) for page in BLOCKS.values())
}


@pytest.fixture
def files(tmp_path):
    shutil.copytree(RELEASES / "0.2/files", tmp_path, dirs_exist_ok=True)
    rows = tickets()[:21]
    rows.to_csv(tmp_path / "tickets.csv", index=False)
    rows[:2].to_csv(tmp_path / "reviews.csv", index=False)
    pd.DataFrame({"text": ["Two crème brûlées for €9"]}).to_csv(tmp_path / "orders.csv", index=False, encoding="cp1252")
    pd.DataFrame({"scan": [png("white")]}).to_parquet(tmp_path / "scans.parquet")
    for name in ("tickets.parquet", "inbox/monday.parquet", "reviews/monday.parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rows[:1].to_parquet(tmp_path / name, index=False)
    shutil.copy(tmp_path / "examples/venues/venue.json", tmp_path)
    for name in ("tickets", "reviews"):
        save_adapter(tmp_path / "adapters" / name, {"model.layers.0.self_attn.q_proj": (576, 576)}, size=0.01)


@pytest.mark.parametrize("title", PROGRAMS)
def test_a_program_runs_and_its_jobs_succeed(title, follow, files, tmp_path):
    # With no GPU, all that can be checked of that page's programs is their arguments.
    follow(PROGRAMS[title], **{"LLM": EngineConfig.from_arguments} if "gpus.md" in title else {})
    outputs = [manifest.parent for manifest in tmp_path.rglob("_manifest.json")]
    assert [output for output in outputs if not (output / "_SUCCESS").exists()] == []
