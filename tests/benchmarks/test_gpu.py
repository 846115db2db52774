"""The command for a GPU machine, rehearsed."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu.roofline import work
from benchmarks.gpu.workloads import MODELS, Load
from tests.support.quiet import ROOT


@pytest.mark.parametrize(("name", "active_parameters"), [("qwen3-8b", 7.57e9), ("qwen3-30b-a3b", 3.03e9)])
def test_one_token_uses_each_active_weight_once(name, active_parameters):
    """The models' published sizes, less the embedding, which is only looked up."""
    flops, values = work(MODELS[name], Load("one", requests=1, shared=0, own=1, answer=1))
    assert (flops / 2, values) == pytest.approx((active_parameters, active_parameters), rel=0.01)


def test_it_runs_without_ray_or_a_network(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray here')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse"]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(\w+) .* x roofline", done.stdout) == ["rayform", "transformers"] * 2
    assert "attention" in done.stdout and done.stdout.endswith("passed\n")
