"""Every family gives transformers' logits, however its tokens are cut into steps, shared, dropped or split."""

import random
import re

import pytest
import torch

from rayform import SamplingParams
from rayform.actors.engine.models import families
from rayform.actors.engine.models.decoder import Decoder
from tests.actors.engine.support import generate, reference_logits, save_tiny, start
from tests.support.quiet import ROOT

from .support import PROBES, logits_of_ranks
from .zoo import ZOO, reference_model

pytestmark = pytest.mark.sweep

TYPES = [name for name in ZOO if name != "qwen4"]
LENGTH = 12
GREEDY = SamplingParams(temperature=0, max_tokens=LENGTH, ignore_eos=True, logprobs=-1)
_choose = random.Random(0).choices
SHARED = _choose(range(20, 300), k=150)
PROMPTS = [SHARED + _choose(range(20, 300), k=length) for length in (35, 1, 38)]
UNRELATED = [_choose(range(20, 300), k=length) for length in (55, 60, 57, 59, 56, 58)]


@pytest.fixture(scope="module", params=TYPES)
def model(request, tmp_path_factory):
    return ZOO[request.param](tmp_path_factory.mktemp(request.param))


def assert_like_transformers(model, outputs):
    for output in outputs:
        [sample] = output.outputs
        logits = reference_logits(reference_model(model), output.prompt_token_ids + sample.token_ids[:-1])[-LENGTH:]
        actual = torch.tensor([[entries[token].logprob for token in range(384)] for entries in sample.logprobs])
        torch.testing.assert_close(actual, logits.log_softmax(-1), atol=5e-4, rtol=0)
        assert sample.token_ids == logits.argmax(-1).tolist()


def test_prompts_share_their_start_across_small_steps(model):
    engine = start(model, max_num_batched_tokens=48)
    assert isinstance(engine._runner.model, Decoder)
    outputs = generate(engine, PROMPTS, GREEDY)
    assert_like_transformers(model, outputs)
    assert sorted(output.num_cached_tokens for output in outputs) == [0, 150, 150]


def test_under_preemption(model):
    runner = start(model, max_num_batched_tokens=48)._runner
    pages = runner.layout.pages_for(200, runner.widest)
    engine = start(model, max_num_batched_tokens=48, kv_cache_memory_bytes=pages * runner.layout.page_bytes)
    assert_like_transformers(model, generate(engine, [*UNRELATED, *PROMPTS], GREEDY))
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("size", [2, 4])
def test_the_ranks_add_up_to_the_model(model, size):
    expected = torch.stack([reference_logits(reference_model(model), probe)[-1] for probe in PROBES.tolist()])
    for logits in logits_of_ranks(model, size):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_bfloat16_is_about_as_close_as_it_is_in_transformers(model):
    """Over several prompts, since in any one, rounding may send an early token to another expert."""
    prompts = [SHARED, *UNRELATED]

    def of_prompts(reference):
        logprobs = [reference_logits(reference, each).float().log_softmax(-1) for each in prompts]
        return torch.cat([own[range(len(each) - 1), each[1:]] for own, each in zip(logprobs, prompts, strict=True)])

    outputs = generate(start(model, dtype="bfloat16"), prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = (pair for each in outputs for pair in zip(each.prompt_logprobs, each.prompt_token_ids, strict=True))
    ours = torch.tensor([entries[token].logprob for entries, token in pairs if entries])
    exact = of_prompts(reference_model(model))
    theirs = of_prompts(type(reference_model(model)).from_pretrained(model, dtype=torch.bfloat16))
    assert (ours - exact).abs().median() < 1.5 * (theirs - exact).abs().median()


def test_the_family_that_the_manual_adds(tmp_path, monkeypatch):
    [code] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    monkeypatch.setattr(families, "FAMILIES", dict(families.FAMILIES))
    exec(code, dict(vars(families)))
    folder = save_tiny(tmp_path, "olmo2")
    engine = start(folder)
    assert isinstance(engine._runner.model, Decoder)
    assert_like_transformers(folder, generate(engine, PROMPTS, GREEDY))


def test_the_manual_lists_every_type():
    page = (ROOT / "docs/models.md").read_text()
    wanted = {name.removesuffix("_text") for name in [*families.FAMILIES, *families.VISION_TYPES]}
    assert wanted <= set(re.findall(r"`(\w+)`", page))


def test_qwen4_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"\(qwen4\) is not supported: it has an indexer"):
        start(ZOO["qwen4"](tmp_path))
