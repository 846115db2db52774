"""The host never waits, at the shapes of real models."""

import numpy as np
import pytest

from rayform import SamplingParams, StructuredOutputsParams
from tests.actors.engine.support import generate

from .null_driver import counted, counters
from .support import save_shape, start_on_gpu

LAYERS, REQUESTS = 4, 1024
NODES_OUTSIDE_LAYERS = 4
LOADS = {
    "plain": {"temperature": 0.6, "top_p": 0.95},
    "logprobs": {"logprobs": 5},
    "prompt logprobs": {"prompt_logprobs": 1},
    "penalty": {"repetition_penalty": 1.05},
    "scored": {"structured_outputs": StructuredOutputsParams(choice=["yes", "no", "maybe so"], score_choices=True)},
}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """The engine, and the nodes of a graph of it."""
    model = save_shape(tmp_path_factory.mktemp("experts"), "qwen3-30b-a3b", num_hidden_layers=LAYERS)
    return start_on_gpu(model, load_format="dummy"), int(counters()["nodes"])


def test_a_layer_of_experts_is_few_nodes(experts):
    _, nodes = experts
    assert 10 * LAYERS < nodes <= 14 * LAYERS + NODES_OUTSIDE_LAYERS


@pytest.mark.parametrize("load", LOADS)
def test_a_load_makes_no_blocking_call(experts, load):
    (engine, _), rng, outputs = experts, np.random.default_rng(len(load)), []
    prompts = rng.integers(100, 30_000, (REQUESTS, 16)).tolist()
    lengths = rng.integers(4, 16, REQUESTS).tolist()
    params = [SamplingParams(max_tokens=length, ignore_eos=True, **LOADS[load]) for length in lengths]
    asked = counted(lambda: outputs.extend(generate(engine, prompts, params)))
    assert [output.outputs[0].finish_reason != "error" for output in outputs] == [True] * REQUESTS
    assert asked["replay"] and asked["sync"] == asked["pageable"] == 0
