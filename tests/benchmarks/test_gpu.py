"""The command for a GPU machine, rehearsed."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.isolation import OutOfTime, run_alone
from benchmarks.gpu.roofline import Roofline, work
from benchmarks.gpu.workloads import MODELS, Load
from tests.support.quiet import ROOT

ONE_TOKEN = Load("one", requests=1, shared=0, own=1, answer=1)


@pytest.mark.parametrize(("name", "active_parameters"), [("qwen3-8b", 7.57e9), ("qwen3-30b-a3b", 3.03e9)])
def test_one_token_uses_each_active_weight_once(name, active_parameters):
    """The models' published sizes, less the embedding, which is only looked up."""
    flops, values, _ = work(MODELS[name], ONE_TOKEN)
    assert (flops / 2, values) == pytest.approx((active_parameters, active_parameters), rel=0.01)


def test_the_hybrid_has_the_weights_of_transformers_model():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS["qwen3.5-9b"]))
    assert work(MODELS["qwen3.5-9b"], ONE_TOKEN)[0] / 2 == pytest.approx(
        model.num_parameters(exclude_embeddings=True), rel=0.001
    )


def test_quantized_layers_are_rated_at_their_own_speed_and_size():
    """Qwen3-8B has 6.95 billion weights in its layers, and 0.62 billion in its head, which stays in 16 bits."""
    computing, reading = Roofline(2e9, 4e9, 1e99, 2), Roofline(1e99, 1e99, 2e9, 2)
    for name, speed, size in (("qwen3-8b", 1, 1), ("qwen3-8b-fp8", 2, 1 / 2), ("qwen3-8b-awq", 1, 1 / 4)):
        seconds = [roof.seconds(MODELS[name], ONE_TOKEN) for roof in (computing, reading)]
        assert seconds == pytest.approx([6.95 / speed + 0.62, 6.95 * size + 0.62], rel=0.01)


def test_the_check_of_answers_allows_rounding_and_refuses_other_tokens():
    pytest.importorskip("triton")
    from benchmarks.gpu.answers import MOST_SHORTFALL, shortfall

    logits, noise = torch.randn(2, 32, 5000, generator=torch.manual_seed(0))
    rounded, wrong = (shortfall(logits, each.argmax(1).tolist()) for each in (logits + 0.2 * noise, noise))
    assert 0 < rounded < MOST_SHORTFALL < wrong


def hang(setting):
    yield {"load": "first"}
    time.sleep(3600)


@pytest.mark.slow
def test_a_task_that_hangs_is_ended_and_keeps_its_figures(monkeypatch):
    figures = run_alone(hang, None, time.monotonic() + 600)
    assert next(figures) == {"load": "first"}
    monkeypatch.setattr("benchmarks.gpu.isolation.time", type("Late", (), {"monotonic": lambda: float("inf")}))
    with pytest.raises(OutOfTime):
        next(figures)


@pytest.mark.slow
def test_it_runs_without_ray_or_a_network(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray here')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--output", tmp_path / "figures.jsonl"]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = [json.loads(line) for line in (tmp_path / "figures.jsonl").read_text().splitlines()]
    assert [each["task"] for each in figures if "times_roofline" in each] == ["rayform"] * 4 + ["transformers"] * 2
    assert {each["checked"]: each["shortfall"] for each in figures if "checked" in each} == {
        "logprobs": 0,
        "documents": 0,
    }
    assert ["attention" in each["relative_errors"] for each in figures if each.get("task") == "kernels"] == [True]
