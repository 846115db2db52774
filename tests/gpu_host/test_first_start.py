"""What a user meets on each generation of GPU, with an old driver, without a compiler, and across two GPUs."""

import json
import os
import subprocess
import sys

import pytest
import torch

from rayform import LLM, SamplingParams
from tests.support.clusters import fixed_cluster
from tests.support.quiet import ROOT

from .null_driver import counted
from .support import save_shape, start_on_gpu

RUN = """
import json, sys
from rayform import SamplingParams
from rayform.actors.engine.execution import tuning_steps
from tests.actors.engine.support import generate
from tests.gpu_host.null_driver import counted
from tests.gpu_host.support import start_on_gpu

tuning_steps.TUNING_SECONDS = 3
engine, outputs = start_on_gpu(sys.argv[1], load_format="dummy"), []
params = SamplingParams(max_tokens=3, ignore_eos=True)
asked = counted(lambda: outputs.extend(generate(engine, [list(range(2000)), [5]], params)))
print(json.dumps(asked | {"tokens": [len(output.outputs[0].token_ids) for output in outputs]}))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_shape(tmp_path_factory.mktemp("model"), "qwen3-30b-a3b", num_hidden_layers=2)


def run(model, **variables):
    """In a new process, since torch asks for the facts of a GPU once."""
    command = [sys.executable, "-c", RUN, model]
    return subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(("capability", "gibibytes"), [(75, 15), (80, 80), (89, 22), (90, 80), (120, 32)])
def test_the_engine_runs_on_its_own_kernels(model, capability, gibibytes):
    done = run(model, NULL_CC=str(capability), NULL_MIB=str(1024 * gibibytes))
    assert done.returncode == 0, done.stderr
    asked = json.loads(done.stdout)
    assert asked["tokens"] == [3, 3] and asked["replay"] and asked["triton"]
    assert "self-check" not in done.stderr
    assert ("no tensor cores" in done.stderr) == (capability == 75)


def test_the_last_line_names_an_old_driver(model):
    line = run(model, NULL_OLD_DRIVER="12040").stderr.splitlines()[-1]
    assert "NVIDIA driver" in line and "supports CUDA 12.4" in line and f"needs CUDA {torch.version.cuda}" in line


def test_an_image_without_a_compiler_is_told_what_to_install(model, tmp_path):
    done = run(model, PATH=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path))
    assert "slower code runs in their place" in done.stderr and "apt-get install gcc" in done.stderr


def test_no_memory_is_stranded(tmp_path):
    engine = start_on_gpu(save_shape(tmp_path, "qwen3-8b"), load_format="dummy", gpu_memory_utilization=0.9)
    with torch.inference_mode():
        engine._runner._largest_step()
    free, total = torch.cuda.mem_get_info()
    assert abs(free - total / 10) < 2**28, f"{(free - total / 10) / 2**20:.0f} MiB"


@pytest.mark.parametrize("has_peers", [True, False])
def test_two_ranks_see_each_other_and_report_a_missing_link(model, monkeypatch, has_peers):
    monkeypatch.setenv("NULL_NO_PEERS", str(int(not has_peers)))
    settings = {"device": "cuda", "load_format": "dummy", "tensor_parallel_size": 2, "max_num_batched_tokens": 64}
    with fixed_cluster(cpus=4, gpus=2), LLM(model, **settings) as llm:
        params = SamplingParams(max_tokens=3, ignore_eos=True)
        asked = counted(lambda: llm.generate([list(range(100)), [5]], params, use_tqdm=False))
        assert asked["replay"] and asked["nccl"]  # Sums are in the graphs, and these send the drawn tokens.
        assert ["no peer-to-peer link" in fallback for fallback in llm.stats().fallbacks] == [True] * (not has_peers)
