"""Sampled frequencies against a plain float64 sampler, logprobs against transformers, and seeds."""

import re
from collections import Counter

import numpy as np
import pytest
import torch

from rayform import SamplingParams
from tests.actors.engine.support import (
    SMOL,
    complete,
    encode,
    generate,
    reference_logits,
    reference_model,
    script,
    start,
)

PROMPT = list(range(40, 90))
HISTORY = [50, 100, 100, 101]
DRAWS = 3000


def plain_probabilities(logits, params, allowed):
    logits = np.where(allowed, logits.double().numpy(), -np.inf)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*PROMPT, *HISTORY}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(HISTORY).items():
        logits[token] -= params.presence_penalty + params.frequency_penalty * count
    weights = np.exp((logits - logits.max()) / params.temperature)
    weights[weights < params.min_p] = 0
    order = np.argsort(-weights)
    weights[order[params.top_k or len(order) :]] = 0
    weights[order[np.cumsum(weights[order]) - weights[order] >= params.top_p * weights.sum()]] = 0
    return weights / weights.sum()


def after_history(output, logits):
    if len(output) < len(HISTORY):
        logits[HISTORY[len(output)]] += 1e4
    return logits


@pytest.mark.slow  # It would take minutes on plain torch.
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5, "top_k": 12},
        {"temperature": 1.4, "top_p": 0.6},
        {"temperature": 0.8, "min_p": 0.1},
        {"top_k": 30, "top_p": 0.8, "min_p": 0.02, "logit_bias": {100: 5.0, 7: 3.0}},
        {"presence_penalty": 1, "frequency_penalty": 0.7, "logit_bias": {100: 7.0, 101: 6.0}},
        {"repetition_penalty": 1.8, "logit_bias": {50: 8.0, 60: 7.0, 100: 7.0}, "top_p": 0.9},
        {"allowed_token_ids": [*HISTORY, *range(200, 220)], "frequency_penalty": -0.5, "top_k": 8},
        {"structured_outputs": {"regex": ".{4}[a-z]+"}, "top_p": 0.85, "temperature": 1.2},
    ],
    ids=lambda fields: "-".join(fields) or "plain",
)
def test_frequencies_follow_a_float64_sampler(tiny, tiny_folder, fields):
    params = SamplingParams(n=DRAWS, seed=1, max_tokens=len(HISTORY) + 1, logits_processors=[after_history], **fields)
    allowed = np.ones(384, bool)
    if params.allowed_token_ids:
        allowed = np.isin(np.arange(384), params.allowed_token_ids)
    if params.structured_outputs:
        allowed = np.array([bool(re.fullmatch(b"[a-z]+", text)) for text in tiny.vocabulary.token_bytes])
    expected = DRAWS * plain_probabilities(
        reference_logits(reference_model(tiny_folder), PROMPT + HISTORY)[-1], params, allowed
    )

    [output] = generate(tiny, [PROMPT], params)
    assert {tuple(sample.token_ids[:-1]) for sample in output.outputs} == {tuple(HISTORY)}
    seen = np.bincount([sample.token_ids[-1] for sample in output.outputs], minlength=384)
    assert not seen[expected == 0].any()
    common = expected >= 10
    cells = [*zip(seen[common], expected[common], strict=True), (seen[~common].sum(), expected[~common].sum() + 1e-9)]
    chi_square = sum((count - mean) ** 2 / mean for count, mean in cells)
    assert chi_square < len(cells) + 4 * np.sqrt(2 * len(cells))


def test_logprobs_agree_with_transformers(smol):
    params = SamplingParams(temperature=1.5, seed=3, logprobs=3, prompt_logprobs=2, max_tokens=6, presence_penalty=1)
    generate(smol, ["The river ran past the mill and"], SamplingParams(max_tokens=1))  # It is cached all the same.
    [output] = generate(smol, ["The river ran past the mill and"], params)
    [sample] = output.outputs
    tokens = output.prompt_token_ids + sample.token_ids
    expected = reference_logits(reference_model(SMOL), tokens).log_softmax(-1)
    assert output.prompt_logprobs[0] is None
    reports = [*output.prompt_logprobs[1:], *sample.logprobs]
    for position, (token, report) in enumerate(zip(tokens[1:], reports, strict=True)):
        count = 2 if position + 1 < len(output.prompt_token_ids) else 3
        assert list(report) == list(dict.fromkeys([token, *expected[position].topk(count).indices.tolist()]))
        for other, entry in report.items():
            assert entry.logprob == pytest.approx(expected[position, other].item(), abs=1e-3)
            assert entry.rank == (expected[position] >= expected[position, other]).sum()
    assert reports[0][tokens[1]].decoded_token == " river"
    own = [report[token].logprob for token, report in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert sample.cumulative_logprob == pytest.approx(sum(own))


def test_prompt_logprobs_span_steps(tiny_folder):
    engine, prompt = start(tiny_folder, max_num_seqs=7), list(range(30, 180))
    expected = reference_logits(reference_model(tiny_folder), prompt).log_softmax(-1)[range(149), prompt[1:]]
    first, second = generate(engine, [prompt, [30]], SamplingParams(prompt_logprobs=0, n=2))
    actual = [report[token].logprob for token, report in zip(prompt[1:], first.prompt_logprobs[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-3, rtol=0)
    assert second.prompt_logprobs == [None]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_seed_gives_the_same_bits_in_any_batch(tiny_folder, dtype):
    seeded = SamplingParams(temperature=0.9, seed=5, max_tokens=40, ignore_eos=True, logprobs=1)
    [alone] = generate(start(tiny_folder, dtype=dtype), [PROMPT], seeded)
    engine = start(tiny_folder, dtype=dtype, max_num_batched_tokens=37)
    prompts, others = [PROMPT[:30], [*PROMPT, 5]], [SamplingParams(max_tokens=9), SamplingParams(temperature=0)]
    for _ in range(3):
        assert generate(engine, [PROMPT, *prompts], [seeded, *others])[0].outputs == alone.outputs
        assert generate(engine, [*prompts, PROMPT], [*others, seeded])[2].outputs == alone.outputs


def test_samples_differ_and_neighbouring_seeds_share_none(tiny):
    outputs = generate(tiny, [PROMPT] * 3, [SamplingParams(n=4, seed=seed, ignore_eos=True) for seed in (1, 2, 1)])
    assert [sample.index for sample in outputs[0].outputs] == [0, 1, 2, 3]
    assert len({tuple(sample.token_ids) for output in outputs[:2] for sample in output.outputs}) == 8
    assert outputs[0].outputs == outputs[2].outputs


def test_bad_words_ban_the_token_that_completes_them(smol):
    free = complete(smol, "The Statue of Liberty is in", temperature=0, max_tokens=4)
    assert free.text.startswith(" New York")
    steered = complete(smol, "The Statue of Liberty is in", temperature=0, max_tokens=4, bad_words=["New York"])
    assert steered.text.startswith(" New")
    assert "New York" not in steered.text


def test_processors_get_the_tokens_so_far(tiny):
    calls = []

    class WithPrompt:
        def __call__(self, prompt, output, logits):
            calls.append((prompt, output))
            return logits.index_fill(0, torch.tensor([prompt[len(output)]]), 1e4)

    def with_a_default(output, logits, extra=0):
        return logits + extra

    assert complete(tiny, PROMPT, max_tokens=2, logits_processors=[WithPrompt(), with_a_default]).token_ids == [40, 41]
    assert calls == [(PROMPT, []), (PROMPT, [40])]


def test_a_processor_cannot_revive_a_masked_token(tiny):
    def flatten(output, logits):
        return torch.zeros_like(logits)

    sample = complete(tiny, PROMPT, logits_processors=[flatten], structured_outputs={"regex": "[0-9]{3}"})
    assert re.fullmatch("[0-9]{3}", sample.text)


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([5, 384], {}, "the prompt has the token id 384"),
        ([-1], {}, "the prompt has the token id -1"),
        ([5] * 512, {}, "the prompt has 512 tokens, .* max_model_len is 512"),
        ("yes " * 100_000, {}, "the prompt has more than [0-9]+ tokens, and max_model_len is 512"),
        ([{"role": "user", "content": None}], {}, "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (PROMPT, {"stop_token_ids": [999]}, "stop_token_ids has the token id 999"),
        (PROMPT, {"logit_bias": {999: 1}}, "logit_bias has the token id 999"),
        (PROMPT, {"allowed_token_ids": [999]}, "allowed_token_ids has the token id 999"),
        (PROMPT, {"allowed_token_ids": [5], "structured_outputs": {"choice": ["no"]}}, "constraint and allowed_token"),
        (PROMPT, {"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids and min_tokens"),
        (PROMPT, {"thinking_token_budget": 3}, "reasoning_parser"),
        (PROMPT, {"logits_processors": [lambda output, logits: 1 / 0]}, "ZeroDivisionError"),
        (PROMPT, {"logits_processors": [lambda output, logits: None]}, "must return a tensor"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_fails_alone(tiny, prompt, fields, message):
    good = SamplingParams(temperature=0)
    before, failed, after = generate(tiny, [PROMPT, prompt, PROMPT], [good, SamplingParams(n=2, **fields), good])
    assert [(sample.finish_reason, sample.valid) for sample in failed.outputs] == [("error", False)] * 2
    assert re.search(message, failed.outputs[0].error)
    assert before.outputs == after.outputs == [complete(tiny, PROMPT, temperature=0)]


def test_lengths(tiny):
    assert len(complete(tiny, [5] * 500, max_tokens=None, ignore_eos=True).token_ids) == 12
    assert complete(tiny, [5] * 511, max_tokens=99, ignore_eos=True).finish_reason == "length"
    for truncation, kept in [(3, 3), (-1, 511)]:
        [output] = generate(tiny, [[5] * 600 + [6]], SamplingParams(truncate_prompt_tokens=truncation))
        assert output.prompt_token_ids == [5] * (kept - 1) + [6]


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({"stop": "swer"}, "the an", "swer"),
        ({"stop": "swer", "include_stop_str_in_output": True}, "the answer", "swer"),
        ({"stop": ["answer is", "r i"]}, "the answe", "r i"),
        ({"stop": ["\n\n"]}, "the answer is é yes", "\n\n"),
        ({"stop": "é"}, "the answer is ", "é"),
        ({"stop": "the", "min_tokens": 2}, "the answer is é yes\n\nno ", "the"),
        ({"stop": "<|im_start|>"}, "the answer is é yes\n\nno the", None),
        ({"stop": "<|im_start|>", "skip_special_tokens": False}, "the answer is é yes\n\nno", "<|im_start|>"),
        ({"detokenize": False}, "", None),
    ],
)
def test_stop_strings(tiny, fields, text, stop_reason):
    tokens = encode(tiny, "the answer is é yes\n\nno<|im_start|> the<|im_end|>")
    sample = complete(tiny, "is the answer", logits_processors=script(tokens), max_tokens=50, **fields)
    assert (sample.text, sample.finish_reason, sample.stop_reason, sample.valid) == (text, "stop", stop_reason, True)
    assert sample.token_ids == tokens[: len(sample.token_ids)]


def test_a_stop_token_ends_the_tokens_but_not_the_text(tiny):
    tokens = encode(tiny, "the answer is")
    fields = {"logits_processors": script(tokens), "stop_token_ids": [tokens[-1]], "ignore_eos": True}
    sample = complete(tiny, PROMPT, **fields)
    assert (sample.text, sample.token_ids, sample.stop_reason) == ("the answer", tokens, tokens[-1])
    assert complete(tiny, PROMPT, include_stop_str_in_output=True, **fields).text == "the answer is"
