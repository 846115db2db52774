"""One model split across real Ray actors gives the tokens of one engine."""

import os
import signal

import pytest
import torch

from rayform import LLM, SamplingParams, StructuredOutputsParams
from tests.actors.engine.support import generate, save_tiny, start
from tests.support.clusters import is_running, live_actors, wait_for

pytestmark = pytest.mark.usefixtures("private_ray")

MODELS = {
    "llama": {},
    "qwen3": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 1},
}
SCHEMA = {"properties": {"open": {"type": "boolean"}, "name": {"type": "string", "maxLength": 5}}, "type": "object"}
JSON = StructuredOutputsParams(json=SCHEMA | {"required": ["open", "name"]})
STORY = "the answer is a long one, and so is this story. " * 3
PROMPTS = [f"{STORY}yes", f"{STORY}no", "count", "open", "name"]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=8),
    SamplingParams(temperature=0, max_tokens=8),
    SamplingParams(temperature=0, max_tokens=60, structured_outputs=JSON),
    SamplingParams(seed=3, max_tokens=60, structured_outputs=JSON),
    SamplingParams(seed=4, top_p=0.9, n=2, max_tokens=8),
]
# A step is shorter than a prompt, so that some steps have no logits.
ARGUMENTS = {"dtype": "float32", "kv_cache_memory_bytes": 2**22, "max_num_batched_tokens": 48}


def split(model, size):
    device = "cuda" if torch.cuda.device_count() >= size else "cpu"
    return LLM(model, tensor_parallel_size=size, device=device, **ARGUMENTS)


def tokens_of(outputs):
    assert all(sample.valid for output in outputs for sample in output.outputs)
    return [sample.token_ids for output in outputs for sample in output.outputs]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("model_type", MODELS)
def test_tokens_are_those_of_size_one(tmp_path, model_type, size):
    model = save_tiny(tmp_path, model_type, **MODELS[model_type])
    expected = tokens_of(generate(start(model, **ARGUMENTS), PROMPTS, PARAMS))
    with split(model, size) as llm:
        assert tokens_of(llm.generate(PROMPTS, PARAMS, use_tqdm=False)) == expected
        if (model_type, size) == ("llama", 2):  # Here, since a replica takes long to start.
            llm.reset_prefix_cache()  # Otherwise equal requests would not reach the new ranks.
            ranks = kill_a_follower(llm)
            assert tokens_of(llm.generate(PROMPTS, PARAMS, use_tqdm=False)) == expected
            wait_for(lambda: not any(map(is_running, ranks)))


def kill_a_follower(llm):
    """Returns the process ids of all the replica's ranks."""
    ranks = list(filter(is_running, live_actors("Worker")))
    [follower] = set(ranks) - {llm.stats().replicas[0].pid}
    os.kill(follower, signal.SIGKILL)
    return ranks
