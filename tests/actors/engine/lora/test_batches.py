"""Adapters and the base in one batch, against transformers with each adapter merged."""

import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rayform import SamplingParams
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.actors.engine.models.lora.cache import AdapterCache
from rayform.actors.engine.models.probe import probe_logits
from rayform.actors.engine.models.step import AdapterInput
from rayform.actors.engine.scheduling.adapters import AdapterLimit, LoadedAdapter
from rayform.params.config import EngineConfig
from tests.actors.engine.models import zoo
from tests.actors.engine.models.formats import quantize
from tests.actors.engine.models.support import KERNELS, PROBES, team
from tests.actors.engine.support import reference_logits, reference_model, save_tiny, start

from .support import (
    assert_each_is_merged,
    assert_greedy,
    greedy,
    linear_modules,
    random_prompt,
    run,
    save_adapter,
    two_adapters,
)


@pytest.fixture(scope="module")
def base(tiny_folder):
    return reference_model(tiny_folder)


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return start(tiny_folder, enable_lora=True, max_loras=2, max_num_batched_tokens=128)


def test_the_base_and_two_adapters_share_a_batch(engine, base, tmp_path, monkeypatch):
    first = save_adapter(tmp_path / "first", linear_modules(base), 1)
    second = save_adapter(tmp_path / "second", linear_modules(base, "v_proj", "up_proj"), 2, r=16)
    adapters, slots = [None, first, second] * 2, engine._runner.model.adapters
    select, seen = slots.select, []
    monkeypatch.setattr(slots, "select", lambda inputs: (seen.append(set(inputs.slots)), select(inputs)))
    outputs = run(engine, [random_prompt(9, 0)] * 3 + [random_prompt(70, 1)] * 3, adapters)
    assert {-1, 0, 1} in seen
    assert_each_is_merged(outputs, adapters, base)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 6


def test_rank_stabilised_scaling_with_one_long_prompt_and_a_prefix_cache_for_each(engine, base, tmp_path):
    modules, options = linear_modules(base), {"r": 16, "lora_alpha": 16, "size": 0.05}
    plain = save_adapter(tmp_path / "plain", modules, 3, scales=lambda name: 1, **options)
    stabilised = save_adapter(tmp_path / "rs", modules, 3, scales=lambda name: 4, use_rslora=True, **options)
    adapters, prompts = [plain, stabilised, None], [random_prompt(300, 2)] * 3
    for cached in (0, 299):
        outputs = run(engine, prompts, adapters)
        assert_each_is_merged(outputs, adapters, base)
        assert [output.num_cached_tokens for output in outputs] == [cached] * 3
        assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 3


def test_an_adapter_is_known_by_its_content(engine, base, tmp_path):
    prompt, modules = random_prompt(80, 3), linear_modules(base)
    for folder, seed, cached in [("one", 4, 0), ("copy", 4, 79), ("one", 5, 0)]:
        saved = save_adapter(tmp_path / folder, modules, seed)
        [output] = run(engine, [prompt], [saved])
        assert_greedy(output, saved.merged(base))
        assert output.num_cached_tokens == cached


def test_the_first_pattern_that_matches_gives_a_modules_rank_and_alpha(engine, base, tmp_path):
    def rank(name):
        return 2 if name.endswith("0.self_attn.q_proj") else 8 if name.endswith("q_proj") else 4

    saved = save_adapter(
        tmp_path,
        linear_modules(base),
        ranks=rank,
        scales=lambda name: (3 if "layers.1.mlp" in name else 8) / rank(name),
        rank_pattern={"layers.0.self_attn.q_proj": 2, "q_proj": 8, "proj": 16},
        alpha_pattern={r"1\.mlp\..*": 3},
    )
    assert_each_is_merged(run(engine, [random_prompt(9)], [saved]), [saved], base)


def test_more_adapters_than_slots_under_preemption(engine, tiny_folder, base, tmp_path):
    layout = engine._runner.layout
    memory = 5 * layout.page_bytes  # Three sequences start in it, and grow to six blocks.
    engine = start(tiny_folder, enable_lora=True, max_loras=2, max_model_len=128, kv_cache_memory_bytes=memory)
    targets = [(), ("q_proj",), ("down_proj",), ("k_proj", "gate_proj"), ("o_proj",)]
    saved = [save_adapter(tmp_path / str(n), linear_modules(base, *each), n) for n, each in enumerate(targets)]
    adapters, prompts = random.Random(0).choices([None, *saved], k=14), [random_prompt(30, n) for n in range(14)]
    assert_each_is_merged(run(engine, prompts, adapters, greedy(40)), adapters, base)
    assert engine.scheduler.preemptions > 0


def test_prompt_logprobs_and_samples_have_the_adapter(engine, base, tmp_path):
    saved, prompt = save_adapter(tmp_path, linear_modules(base), 6), random_prompt(20, 4)
    [output] = run(engine, [prompt], [saved], SamplingParams(n=2, seed=0, max_tokens=3, logprobs=0, prompt_logprobs=0))
    for sample in output.outputs:
        tokens = prompt + sample.token_ids
        expected = reference_logits(saved.merged(base), tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        steps = [*output.prompt_logprobs[1:], *sample.logprobs]
        actual = torch.tensor([step[token].logprob for step, token in zip(steps, tokens[1:], strict=True)])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_an_adapter_that_waits_for_a_slot_is_not_overtaken_for_ever():
    busy, rare = (LoadedAdapter(key, {}, None) for key in "ab")
    limit, running = AdapterLimit(slots=1, patience=3), [SimpleNamespace(adapter=busy)]
    waiting = deque(SimpleNamespace(adapter=each) for each in [rare, *[busy] * 10, None])
    while limit.arrange(waiting, running):
        running.append(waiting.popleft())
    assert [each.adapter for each in running] == [busy] * 4 + [None]
    assert limit.arrange(waiting, running[-1:])
    assert waiting[0].adapter is rare


@pytest.mark.parametrize("name", ["awq", "fp8-blocks"])
def test_on_a_quantized_base(tiny_folder, tmp_path, name):
    quantized, twin = quantize.write(tiny_folder, name, tmp_path)
    adapters = two_adapters(base := reference_model(twin), tmp_path)
    outputs = run(start(quantized, enable_lora=True, max_loras=2), [random_prompt(20)] * 3, adapters)
    assert_each_is_merged(outputs, adapters, base)


@pytest.mark.parametrize("arguments", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_in_fewer_bits_an_adapter_adds_little_error(tiny_folder, base, tmp_path, arguments):
    engine, prompt = start(tiny_folder, enable_lora=True, max_loras=2, **arguments), random_prompt(100)
    adapters = two_adapters(base, tmp_path)
    outputs = run(engine, [prompt] * 3, adapters, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = torch.tensor([[each.prompt_logprobs[at][prompt[at]].logprob for at in range(1, 100)] for each in outputs])
    models = [saved.merged(base) if saved else base for saved in adapters]
    exact = torch.stack([reference_logits(each, prompt).log_softmax(-1)[range(99), prompt[1:]] for each in models])
    errors, effects = (ours - exact).abs().mean(1), (exact[::2] - exact[1]).abs().mean(1)
    assert errors.max() < 2 * errors[1] < effects.min()


def test_on_transformers_own_layers(tmp_path):
    model = save_tiny(tmp_path / "model", "gpt2")
    adapters = two_adapters(base := reference_model(model), tmp_path)
    outputs = run(start(model, enable_lora=True, max_loras=2), [random_prompt(20)] * 3, adapters)
    assert_each_is_merged(outputs, adapters, base)


@pytest.mark.sweep
@pytest.mark.parametrize("family", [name for name in zoo.ZOO if name != "qwen4"])
def test_every_family_on_two_ranks(tmp_path, family):
    model = zoo.ZOO[family](tmp_path / "model")
    base = zoo.reference_model(model)
    saved = save_adapter(tmp_path / "adapter", linear_modules(base), size=0.05)
    config = EngineConfig(model=model, tensor_parallel_size=2, enable_lora=True)
    checkpoint = Checkpoint(config)
    shards = [Loader(config, checkpoint, ranks).load(KERNELS, 32) for ranks in team(2)]
    factors = AdapterCache(shards[0].adapters).get(saved.read()).factors

    @torch.no_grad()
    def logits_of(shard):
        shard.adapters.select(AdapterInput(np.zeros(32, np.int64), {0}, {0: factors}))
        return probe_logits(shard, PROBES)

    expected = torch.stack([reference_logits(saved.merged(base), probe)[-1] for probe in PROBES.tolist()])
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(logits_of, shards)), [expected] * 2, atol=2e-4, rtol=0)


def test_resetting_the_prefix_cache_covers_each_adapter(tiny_folder, tmp_path):
    engine, base = start(tiny_folder, enable_lora=True), reference_model(tiny_folder)
    adapters, cached = [None, save_adapter(tmp_path, linear_modules(base, "q_proj"))], []
    for is_reset in (False, False, True, False):
        if is_reset:
            engine.reset_prefix_cache()
        outputs = run(engine, [random_prompt(70)] * 2, adapters)
        assert_each_is_merged(outputs, adapters, base)
        cached.append([output.num_cached_tokens for output in outputs])
    assert cached == [[0, 0], [69, 69], [0, 0], [69, 69]]
