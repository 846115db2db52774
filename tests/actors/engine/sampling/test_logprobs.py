"""The texts of the tokens in logprobs, and logits that are not numbers."""

import pytest
import torch

from rayform import SamplingParams
from tests.actors.engine.support import encode, generate, reference_logits, reference_model, script

TEXT = "a 🦩 by the 湖泊"
SCORED = {"choice": ["yes", "no"], "score_choices": True}


def chosen_texts(tokens, logprobs):
    return [entries[token].decoded_token for token, entries in zip(tokens, logprobs, strict=True) if entries]


@pytest.mark.parametrize("fields", [{}, {"logit_bias": {5: 1}}], ids=["forced", "sampled"])
def test_the_token_that_completes_a_character_carries_it(tiny, fields):
    params = SamplingParams(
        max_tokens=40, logprobs=2, prompt_logprobs=2, structured_outputs={"choice": [TEXT]}, **fields
    )
    [output] = generate(tiny, [f"Say {TEXT}"], params)
    [sample] = output.outputs
    assert "".join(chosen_texts(sample.token_ids, sample.logprobs)) == f"{TEXT}<|im_end|>"
    assert "".join(chosen_texts(output.prompt_token_ids, output.prompt_logprobs)) == f"ay {TEXT}"


def test_the_likeliest_tokens_complete_a_character_too(tiny):
    lake, other = encode(tiny, "湖"), encode(tiny, "湗")
    [output] = generate(tiny, ["a"], SamplingParams(max_tokens=3, logprobs=-1, logits_processors=script(lake)))
    assert output.outputs[0].logprobs[2][other[2]].decoded_token == "湗"


def test_the_logprobs_of_tokens_that_are_asked_for(tiny, tiny_folder):
    asked, prompt, fields = [7, 300, 41], [5, 6, 7], {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    params = [SamplingParams(logprobs=2, **fields), SamplingParams(logprob_token_ids=asked, **fields)]
    params.append(SamplingParams(logprob_token_ids=asked, structured_outputs={"choice": ["yes"]}))
    plain, sample, forced = (output.outputs[0] for output in generate(tiny, [prompt] * 3, params))
    expected = reference_logits(reference_model(tiny_folder), prompt + sample.token_ids[:-1])[2:].log_softmax(-1)
    for token, entries, row in zip(sample.token_ids, sample.logprobs, expected, strict=True):
        order = row.argsort(descending=True).tolist()
        assert {each: (entry.logprob, entry.rank) for each, entry in entries.items()} == {
            each: (pytest.approx(float(row[each]), abs=1e-3), order.index(each) + 1) for each in (token, *asked)
        }
    assert [len(entries) for entries in plain.logprobs] == [2] * 3
    assert {entries[7].logprob for entries in forced.logprobs} == {-torch.inf}
    [stray] = generate(tiny, [prompt], SamplingParams(logprob_token_ids=[384]))
    assert "logprob_token_ids has the token id 384" in stray.outputs[0].error
    with pytest.raises(ValueError, match="logprobs must be the length of logprob_token_ids"):
        SamplingParams(logprobs=1, logprob_token_ids=asked)


def spoil(engine, monkeypatch, columns):
    """Put NaN in some of the logits that the model gives, before their masks apply."""
    model = engine._runner.model
    healthy = model.logits

    def logits(states, masks):
        values = healthy(states, None)
        values[:, columns] = torch.nan
        if masks is not None:
            engine._runner.kernels.apply_masks(values, masks)
        return values

    monkeypatch.setattr(model, "logits", logits)


@pytest.mark.parametrize("whole", [True, False], ids=["all NaN", "one NaN"])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9},
        {"structured_outputs": {"regex": "[0-9]*"}},
        {"structured_outputs": SCORED},
        {"logprobs": 1, "allowed_token_ids": [5]},
        {"prompt_logprobs": 1, "structured_outputs": {"choice": ["all forced"]}},
    ],
    ids=["greedy", "sampled", "could end", "scored", "logprobs", "prompt_logprobs"],
)
def test_nan_logits_fail_their_row(tiny, monkeypatch, whole, fields):
    spoil(tiny, monkeypatch, slice(None) if whole else encode(tiny, "7"))
    [output] = generate(tiny, ["the answer is"], SamplingParams(**fields))
    [sample] = output.outputs
    assert (sample.valid, sample.finish_reason, sample.parsed, sample.probabilities) == (False, "error", None, None)
    assert "not numbers" in sample.error


def test_a_nan_fails_no_other_row(tiny):
    def poison(output, logits):
        return logits.index_fill(0, torch.tensor([9]), torch.nan) if output else logits

    healthy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    [alone] = generate(tiny, ["yes"], healthy)
    bad, good = generate(tiny, ["yes", "yes"], [SamplingParams(ignore_eos=True, logits_processors=[poison]), healthy])
    assert bad.outputs[0].error == "the model's logits are not numbers after 1 tokens"
    assert good.outputs == alone.outputs
