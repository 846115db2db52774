"""The programs under examples/, run as a user runs them."""

import ast
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
import pytest
import yaml

from rayform import SamplingParams
from rayform.params.config import EngineConfig

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(program, *arguments):
    command = [sys.executable, EXAMPLES / program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def printed_by(follow, capsys):
    """A function that runs a program in this process, on the shared model, and returns the lines that it prints."""

    def run_here(program):
        follow([("python", (EXAMPLES / program).read_text(encoding="utf-8"))])
        return capsys.readouterr().out.splitlines()

    return run_here


def test_structured_outputs(printed_by):
    lines = dict(line.split(": ", 1) for line in printed_by("vllm/structured_outputs.py"))
    assert {name: type(value) for name, value in json.loads(lines["json"]).items()} == {"reasoning": str, "result": int}
    assert lines["choice"] in ("Positive", "Negative")
    assert re.fullmatch(r"'\w+@\w+\.com' True", lines["regex"])


def test_sampling(printed_by):
    *samples, seeded, repeated, stopped = printed_by("vllm/sampling.py")
    assert len({sample.partition(": ")[2] for sample in samples}) == 3
    assert seeded == repeated
    text, _, stop = stopped.removeprefix("stopped: ").rpartition(" by ")
    assert ast.literal_eval(stop) == "\n\n"
    assert "\n\n" not in ast.literal_eval(text)


@pytest.mark.slow
def test_questions_in_a_subprocess():
    schema = json.loads((EXAMPLES / "questions/schema.json").read_text())
    jsonschema.validate(json.loads(run("questions/questions.py")), schema)


def test_receipts(follow, tmp_path):
    run("receipts/draw.py", tmp_path / "scans")
    follow([("sh", f"rayform run {shlex.quote(str(EXAMPLES / 'receipts/job.yaml'))} --input scans --output out")])
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert {row["path"]: (row["parsed"]["shop"].title(), row["parsed"]["total"]) for row in rows} == {
        "corner-bakery.png": ("Corner Bakery", 7.5),
        "green-market.png": ("Green Market", 12.25),
        "harbor-books.png": ("Harbor Books", 31.0),
    }


def test_the_settings_for_a_picture_are_well_formed():
    settings = yaml.safe_load((EXAMPLES / "questions/smolvlm.yaml").read_text())
    config = EngineConfig.from_arguments(settings["model"], **settings["engine"])
    assert (config.enable_prefix_caching, config.max_num_seqs, settings["vision"]) == (False, 1, True)


def test_the_settings_for_four_gpus_are_well_formed():
    settings = yaml.safe_load((EXAMPLES / "questions/qwen3-30b-a3b.yaml").read_text())
    assert EngineConfig.from_arguments(settings["model"], **settings["engine"]).tensor_parallel_size == 4
    assert SamplingParams(**settings["sampling"]).top_k == 40
