"""A job checks its models before Ray starts, and records the context length that each engine reports."""

import json
import subprocess
import sys

import pytest

from rayform import InputError
from rayform.actors.engine.models.thinking import may_think
from rayform.jobs.runner import models
from rayform.params.config import EngineConfig
from tests.jobs.support import numbered, plan, run, write_input
from tests.support.quiet import ROOT

LOOK_UP = """
import sys
from pathlib import Path
from rayform.jobs.runner.models import Models
from tests.jobs.support import plan
job = plan(Path(sys.argv[1]), sampling_params={"structured_outputs": {"choice": ["a", "b"]}})
Models(job, {}, None).look_up()
print(job.manifest.first.defaults["temperature"], sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def test_the_caller_loads_neither_transformers_nor_torch(tmp_path):
    write_input(tmp_path, numbered(1))
    assert subprocess.check_output([sys.executable, "-c", LOOK_UP, tmp_path], cwd=ROOT, text=True) == "0.0 []\n"


def test_a_missing_model_and_an_unfit_later_one_are_refused_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_runs_here", lambda: True)
    write_input(tmp_path, numbered(1))
    (folder := tmp_path / "model").mkdir()
    with pytest.raises(InputError, match=r"has no config\.json"):
        models.Models(plan(tmp_path, model=folder), {}, None).look_up()
    (folder / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(InputError, match="not supported"):
        models.Models(plan(tmp_path, steps={"first": {}, "later": {"model": folder}}), {}, None).look_up()


@pytest.mark.parametrize(
    ("file", "content", "thinks"),
    [
        ("chat_template.jinja", "{{ messages }}", False),
        ("chat_template.jinja", "{{ messages }}<think>", True),
        ("tokenizer_config.json", '{"chat_template": "{{ messages }}\\u003cthink\\u003e"}', True),
        ("chat_template.json", '{"chat_template": "{{ messages }}Here\'s my response: \\"\\""}', True),
        ("tekken.json", "{}", True),
    ],
)
def test_only_a_template_without_markers_rules_out_thinking(tmp_path, file, content, thinks):
    (tmp_path / file).write_text(content)
    assert may_think(EngineConfig(model=str(tmp_path)), {}) is thinks
    assert may_think(EngineConfig(model=str(tmp_path)), {"chat_template": "{{ messages }}[THINK]"})


@pytest.mark.usefixtures("private_ray")
def test_the_manifest_has_the_context_that_the_engine_reports(tmp_path):
    write_input(tmp_path, numbered(1))
    run(tmp_path, engine={"max_model_len": 777})
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["context"] == 777
