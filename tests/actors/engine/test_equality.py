"""In float32, greedy tokens are those of transformers' `generate`, however the engine gets to them."""

import pytest
import torch
from transformers import AutoTokenizer

from rayform import SamplingParams

from .support import GPT2, SMOL, generate, reference_model, start

pytestmark = pytest.mark.slow  # It would take minutes on plain torch.

STORY = (
    "The lighthouse stood on a rock two miles from the harbour, and for forty years one family had kept its lamp "
    "burning. Every evening they climbed the stairs, trimmed the wick, wound the clockwork and wrote the weather in "
    "a book. In winter the supply boat could not always land, so they stored oil, flour and salted fish in the cellar."
)
PROMPTS = ["The capital of France is", f"{STORY} One night", f"{STORY} In summer,", STORY[:230], "1, 2, 3, 4,", "Hi"]
LENGTH = 20
GREEDY = SamplingParams(temperature=0, max_tokens=LENGTH)


@pytest.fixture(scope="module", params=[SMOL, GPT2], ids=["smollm2", "gpt2"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def expected(name):
    model, tokenizer = reference_model(name), AutoTokenizer.from_pretrained(name)
    prompts = [torch.tensor([tokenizer.encode(prompt)]) for prompt in PROMPTS]
    return [model.generate(ids, do_sample=False, max_new_tokens=LENGTH)[0, ids.shape[1] :].tolist() for ids in prompts]


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def test_alone_and_on_a_prefix_cache_hit(name, expected):
    engine = start(name, cpus_per_replica=2)
    alone = [generate(engine, [prompt], GREEDY)[0] for prompt in PROMPTS]
    assert tokens_of(alone) == expected
    story = len(AutoTokenizer.from_pretrained(name).encode(STORY))
    assert [output.num_cached_tokens for output in alone[::2]] == [0, story, 0]

    again = generate(engine, PROMPTS, GREEDY)
    assert tokens_of(again) == expected
    assert [output.num_cached_tokens for output in again] == [len(output.prompt_token_ids) - 1 for output in again]


def test_in_a_mixed_batch_with_chunked_prefill(name, expected):
    engine = start(name, max_num_batched_tokens=23)
    others = [SamplingParams(temperature=1.2, top_k=5, max_tokens=7), SamplingParams(top_p=0.5, n=2, max_tokens=30)]
    outputs = generate(engine, [*PROMPTS, STORY, "Once"], [GREEDY] * len(PROMPTS) + others)
    assert tokens_of(outputs[: len(PROMPTS)]) == expected


def test_under_preemption(name, expected):
    three_blocks = 3 * 64 * {SMOL: 46080, GPT2: 73728}[name]
    engine = start(name, kv_cache_memory_bytes=three_blocks)
    assert tokens_of(generate(engine, [PROMPTS[3]] * 3 + PROMPTS, GREEDY)) == [expected[3]] * 3 + expected
    assert engine.scheduler.preemptions > 0
