"""What the engine does with a constraint: forced tokens, endings, retries, budgets and scores."""

import json
import random
import re

import jsonschema
import pytest
import torch

from rayform import SamplingParams
from rayform.actors.engine.requests.retries import RETRIES
from rayform.actors.engine.requests.scoring import SCORE_TOLERANCE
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

FLAGS = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "busy": {"type": "boolean"}},
    "required": ["open", "busy"],
}
REPORT = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "parts": {"type": "array", "items": FLAGS},
        "height": {"type": "integer", "minimum": 10},
    },
    "required": ["text", "height"],
}
TIERS = pytest.mark.parametrize("uses", [1, 10_000], ids=["one-off", "shared"])


def count_steps(engine, monkeypatch):
    steps, launch = [], engine._launch
    monkeypatch.setattr(engine._runner.kernels, "free_tokens", 0)  # A right draft would save a step too.
    monkeypatch.setattr(engine, "_launch", lambda chunks: steps.append(sum(n for _, n in chunks)) or launch(chunks))
    return steps


@TIERS
def test_forced_text_is_spelled_as_the_tokenizer_would_and_is_not_sampled(smol, uses, monkeypatch):
    steps, before = count_steps(smol, monkeypatch), smol.counts.forced_tokens
    sample = complete(
        smol,
        '{"open": true, "busy": false}\n' * 3,
        uses,
        temperature=0,
        max_tokens=40,
        logprobs=1,
        structured_outputs={"json": FLAGS},
    )
    assert sample.token_ids == [*encode(smol, sample.text), 2]
    assert sample.parsed == json.loads(sample.text)
    assert len(steps) == 2 == len(sample.token_ids) - (smol.counts.forced_tokens - before)
    own = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert sum(logprob < 0 for logprob in own) == 2


def test_an_answer_that_is_all_forced_needs_no_step(tiny, monkeypatch):
    steps = count_steps(tiny, monkeypatch)
    sample = complete(tiny, "yes", structured_outputs={"choice": ["the answer"]})
    assert (sample.text, sample.finish_reason, sample.valid, steps) == ("the answer", "stop", True, [])


def test_logprobs_are_over_the_allowed_tokens(tiny):
    sample = complete(tiny, "yes", logprobs=-1, structured_outputs={"regex": "[0-4]"})
    assert {entry.decoded_token for entry in sample.logprobs[0].values()} == set("01234")
    assert torch.tensor([entry.logprob for entry in sample.logprobs[0].values()]).exp().sum() == pytest.approx(1)


def test_the_tier_does_not_change_the_text(tiny):
    params = SamplingParams(n=20, seed=0, max_tokens=60, structured_outputs={"json": REPORT})
    assert generate(tiny, ["yes"], params, uses=1)[0].outputs == generate(tiny, ["yes"], params, uses=10_000)[0].outputs


def test_limits_and_stop_strings_hold_inside_forced_text(tiny):
    constraint = {"choice": ["the answer is yes"]}
    cut = complete(tiny, "yes", max_tokens=2, structured_outputs=constraint)
    assert (cut.text, cut.finish_reason, cut.valid, cut.parsed) == ("the answer", "length", False, None)
    assert cut.error.startswith("cut off at 2 tokens")
    stopped = complete(tiny, "yes", stop="sw", structured_outputs=constraint)
    assert (stopped.text, stopped.stop_reason, stopped.valid, len(stopped.token_ids)) == ("the an", "sw", False, 2)


def test_half_a_character_is_no_answer(tiny):
    wishes = script(encode(tiny, "a天"))
    sample = complete(tiny, "yes", max_tokens=2, logits_processors=wishes, structured_outputs={"regex": ".+"})
    assert (sample.text, sample.valid) == ("a\ufffd", False)


def test_bad_words_and_penalties_see_forced_text(tiny):
    avoided = complete(
        tiny, "yes", bad_words=["the answer"], max_tokens=30, structured_outputs={"choice": ["the answer"]}
    )
    assert avoided.valid
    assert avoided.token_ids[:2] != encode(tiny, "the answer")
    fields = {"n": 200, "seed": 0, "structured_outputs": {"regex": "7-7-7-7-7-[78]"}}
    [output] = generate(tiny, ["yes"], SamplingParams(frequency_penalty=2, **fields))
    assert sum(sample.text[-1] == "8" for sample in output.outputs) > 195


@pytest.mark.parametrize(
    ("regex", "stop", "wanted", "text", "valid"),
    [
        (r"\w+@\w+\.com\n", "\n", "a@b.com\n", "a@b.com", True),
        (r"[a-z]+(\n[a-z]+)*", "\n", "yes\nno", "yes", True),
        (r"[a-z]+ [a-z]+", " ", "the answer", "the", False),
    ],
)
def test_an_answer_is_valid_only_if_it_was_complete_at_its_stop_string(tiny, regex, stop, wanted, text, valid):
    wishes = script(encode(tiny, wanted))
    sample = complete(tiny, "yes", stop=stop, logits_processors=wishes, structured_outputs={"regex": regex})
    assert (sample.text, sample.valid, sample.error is None) == (text, valid, valid)


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 16}, {"logit_bias": {2: -torch.inf}}])
def test_nothing_keeps_a_complete_answer_from_ending(tiny, fields):
    sample = complete(tiny, "yes", structured_outputs={"regex": "[0-9]{1,3}"}, **fields)
    assert (sample.finish_reason, sample.valid) == ("stop", True)


def test_allowed_tokens_need_not_list_the_end(tiny):
    sample = complete(tiny, "yes", allowed_token_ids=encode(tiny, "7"), structured_outputs={"regex": "7[a-z]*"})
    assert (sample.text, sample.finish_reason, sample.valid) == ("7", "stop", True)


def test_no_end_token_cuts_an_answer_short(tiny):
    [dash] = encode(tiny, "-")
    fields = {"stop_token_ids": [dash], "logit_bias": {2: 50, dash: 100}}
    sample = complete(tiny, "yes", structured_outputs={"regex": "[a-z-]{3}[0-9]+"}, **fields)
    assert re.fullmatch("---[0-9]+", sample.text)
    assert (sample.stop_reason, sample.valid) == (dash, True)


def test_a_model_cannot_loop_on_whitespace_or_digits(smol):
    blanks = {token: 100 for token, text in enumerate(smol.vocabulary.token_bytes) if text.isspace()}
    sample = complete(
        smol, "JSON:", temperature=0, max_tokens=200, logit_bias=blanks, structured_outputs={"json": FLAGS}
    )
    assert (sample.finish_reason, sample.valid) == ("stop", True)

    schema = {"properties": {"score": {"type": "number"}, "votes": {"type": "integer"}}, "required": ["score", "votes"]}
    digits = dict(zip([*encode(smol, "1"), *encode(smol, "."), *encode(smol, "0")], [100, 100, 90], strict=True))
    constraint = {"json": {"type": "object", **schema}}
    sample = complete(smol, "JSON:", temperature=0, max_tokens=200, logit_bias=digits, structured_outputs=constraint)
    assert sample.finish_reason == "stop"
    assert 0 < sample.parsed["score"] < 1e308
    assert 1e6 < sample.parsed["votes"] < 2**63


def test_an_answer_that_fails_an_unenforced_keyword_is_sampled_again(tiny):
    schema = {"type": "array", "items": {"type": "string", "pattern": "^[0-9]{2}$"}, "minItems": 2, "maxItems": 2}
    constraint, attempts = {"json": schema | {"uniqueItems": True}}, []
    twins = script(encode(tiny, '["77", "77"]'))[0]

    def stubborn_for(count):
        def process(output, logits):
            if not output:
                attempts.append(count)
            return twins(output, logits) if attempts.count(count) <= count else logits

        return [process]

    mended = complete(tiny, "yes", temperature=0, logits_processors=stubborn_for(2), structured_outputs=constraint)
    assert mended.valid
    assert mended.parsed[0] != mended.parsed[1]
    hopeless = complete(tiny, "yes", temperature=0, logits_processors=stubborn_for(99), structured_outputs=constraint)
    assert (hopeless.text, hopeless.finish_reason, hopeless.valid, hopeless.parsed) == (
        '["77", "77"]',
        "stop",
        False,
        None,
    )
    assert "uniqueItems" in hopeless.error
    assert (attempts.count(2), attempts.count(99)) == (3, 1 + RETRIES)


def test_a_cut_off_answer_names_the_keywords_that_did_not_hold_it_back(tiny):
    schema = {
        "type": "object",
        "properties": {"pair": {"type": "string", "pattern": r"^(a+) \1$"}},
        "required": ["pair"],
    }
    cut = complete(tiny, "yes", max_tokens=2, structured_outputs={"json": schema})
    assert cut.error.endswith("; masks cannot enforce pattern at #/properties/pair")


@TIERS
def test_an_answer_finishes_within_any_budget_that_has_room_for_one(tiny, uses):
    constraint = {"json": REPORT, "finish_within_max_tokens": True}
    budgets = range(1, 70, 2)
    params = [SamplingParams(n=4, seed=0, max_tokens=budget, structured_outputs=constraint) for budget in budgets]
    outputs = generate(tiny, ["yes"] * len(params), params, uses=uses)
    shortest = int(re.search("the shortest valid answer has ([0-9]+) tokens", outputs[0].outputs[0].error)[1])
    assert shortest <= len(encode(tiny, '{"text": "", "height": 10}'))
    for budget, output in zip(budgets, outputs, strict=True):
        for sample in output.outputs:
            assert (sample.finish_reason == "error") == (not sample.valid) == (budget < shortest)
            if sample.valid:
                jsonschema.validate(json.loads(sample.text), REPORT)
                assert len(sample.token_ids) <= budget
    assert "length" in {sample.finish_reason for sample in outputs[-5].outputs}


def test_a_budget_that_is_ample_changes_nothing(tiny):
    plain = complete(tiny, "yes", seed=0, max_tokens=60, structured_outputs={"json": FLAGS})
    constraint = {"json": FLAGS, "finish_within_max_tokens": True}
    assert complete(tiny, "yes", seed=0, max_tokens=60, structured_outputs=constraint) == plain


LABELS = ["bill", "billing", "billing error", "billing error refund", "tier 1", "tier 10", "tier 2", "other"]


def label_probabilities(engine, model, prompt):
    scores = []
    for label in LABELS:
        is_prefix = any(other != label and other.startswith(label) for other in LABELS)
        tokens = encode(engine, label) + [2] * is_prefix
        logprobs = reference_logits(model, prompt + tokens).log_softmax(-1)[len(prompt) - 1 :]
        scores.append(logprobs[range(len(tokens)), tokens].sum())
    return dict(zip(LABELS, torch.stack(scores).double().softmax(0).tolist(), strict=True))


def test_scores_are_the_models_probabilities_and_share_their_prefixes(smol, monkeypatch):
    prompt, steps = encode(smol, "Ticket: I was charged twice for one order.\nLabel:\n"), count_steps(smol, monkeypatch)
    sample = complete(smol, prompt, temperature=0, structured_outputs={"choice": LABELS, "score_choices": True})
    expected = label_probabilities(smol, reference_model(SMOL), prompt)
    assert sample.probabilities == pytest.approx(expected, rel=2e-3)
    assert sample.text == sample.parsed == max(expected, key=expected.get)
    forks = {tuple(tokens[:end]) for tokens in (encode(smol, label) for label in LABELS) for end in range(1, 5)}
    assert sum(steps) <= len(prompt) + len(forks)


@pytest.mark.parametrize("seed", range(3))
def test_many_labels_are_scored_within_the_bound_for_less_work(smol, monkeypatch, seed):
    words = ["billing", "refund", "card", "late", "zebra", "quartz", "lost parcel"]
    labels = random.Random(seed).sample([*words, *(f"{one} {other} of mine" for one in words for other in words)], 40)
    prompt, steps = encode(smol, f"Ticket {seed}: I was charged twice.\nLabel:\n"), count_steps(smol, monkeypatch)

    def scored(**options):
        steps.clear()
        constraint = {"choice": labels, "score_choices": True} | options
        return complete(smol, prompt, temperature=0, structured_outputs=constraint), sum(steps)

    (quick, quick_tokens), (exact, exact_tokens) = scored(), scored(exact_scores=True)
    assert sum(abs(quick.probabilities[label] - exact.probabilities[label]) for label in labels) / 2 <= SCORE_TOLERANCE
    assert quick.text == exact.text
    assert quick_tokens - len(prompt) < exact_tokens


def test_scored_labels_are_drawn_by_their_probabilities(tiny_folder):
    engine, constraint = start(tiny_folder, max_num_seqs=16), {"choice": list("abc"), "score_choices": True}
    [output] = generate(engine, ["yes"], SamplingParams(n=600, seed=0, structured_outputs=constraint))
    for label, probability in output.outputs[0].probabilities.items():
        assert sum(sample.text == label for sample in output.outputs) / 600 == pytest.approx(probability, abs=0.06)
    refused = complete(engine, "yes", logit_bias={5: 1}, structured_outputs=constraint)
    assert "logit_bias cannot be combined with score_choices" in refused.error
