"""Pooling models give what transformers gives, with the settings of their sentence-transformers files."""

from functools import partial

import pytest
import safetensors.torch
import torch
from torch.nn.functional import cosine_similarity, normalize

from rayform import InputError, PoolingParams, SamplingParams
from rayform.actors.engine.models.identity import identify
from rayform.actors.engine.pooling.recipe import ENCODER_TYPES
from rayform.params.config import EngineConfig
from rayform.params.requests import Request, TextPrompt, TokensPrompt

from .support import modules, outputs_of, run, save_pooler, start, states_of, text_of, tokenizer, vectors

TEXTS = ["", "a <pad> b", text_of(15), text_of(70), text_of(270)]
MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    files = modules(MEAN, "Normalize") | {"sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True}}
    return save_pooler(folder, files=files), start(folder), folder


@pytest.mark.parametrize("model_type", [*ENCODER_TYPES, "qwen3"])
def test_each_family_embeds_and_classifies_as_transformers_does(tmp_path, model_type):
    model = save_pooler(tmp_path / "embed", model_type, files=modules(MEAN))
    expected = torch.stack([states_of(model, text).mean(0) for text in TEXTS])
    assert_close(vectors(start(tmp_path / "embed", max_num_batched_tokens=100), TEXTS), expected)

    model = save_pooler(tmp_path / "classify", model_type, labels=3)
    logits = torch.cat([model(**tokenizer()(text, return_tensors="pt")).logits for text in TEXTS])
    assert_close(vectors(start(tmp_path / "classify"), TEXTS, "classify"), logits.softmax(1))


@pytest.mark.parametrize("arguments", [{"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_narrow_types_stay_close(bert, arguments):
    _, engine, folder = bert
    narrow, exact = vectors(start(folder, **arguments), TEXTS[:3]), vectors(engine, TEXTS[:3])
    assert cosine_similarity(narrow, exact).min() > 0.999
    assert not torch.equal(narrow, exact)


def test_a_text_gets_the_same_bits_in_any_batch(bert):
    texts = [text_of(length, length) for length in range(1, 18)]
    assert torch.equal(vectors(bert[1], texts), torch.cat([vectors(bert[1], [text]) for text in texts]))


def test_modes_prompts_and_dense_layers_follow_the_files(tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    files = modules({"pooling_mode": modes, "include_prompt": False}, "Dense", "Normalize") | {
        "2_Dense/config.json": {"out_features": 10, "activation_function": "torch.nn.modules.activation.Tanh"},
        "config_sentence_transformers.json": {"prompts": {"query": "q r ", "doc": "d "}, "default_prompt_name": "doc"},
    }
    model, dense = save_pooler(tmp_path, files=files), torch.nn.Linear(6 * 48, 10).requires_grad_(False)
    tensors = {"linear.weight": dense.weight, "linear.bias": dense.bias}
    safetensors.torch.save_file(tensors, tmp_path / "2_Dense/model.safetensors")
    engine, texts = start(tmp_path), TEXTS[2:4]

    def expected(prompt, text):
        skipped = 1 + len(prompt.split())
        own = states_of(model, prompt + text)[skipped:]
        weights = torch.arange(len(own))[:, None] + skipped + 1
        weighted = (own * weights).sum(0) / weights.sum()
        return dense(
            torch.cat([own[0], own.amax(0), own.mean(0), own.sum(0) / len(own) ** 0.5, weighted, own[-1]])
        ).tanh()

    documents, queries = (torch.stack([expected(prompt, text) for text in texts]) for prompt in ("d ", "q r "))
    assert_close(vectors(engine, texts), normalize(documents))
    assert_close(vectors(engine, texts, prompt_name="query", use_activation=False), queries)
    assert_close(vectors(engine, texts, dimensions=4), normalize(documents[:, :4]))


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_a_cross_encoder_scores_pairs_with_its_own_activation(tmp_path, activation):
    model = save_pooler(tmp_path, labels=1, sbert_ce_default_activation_function=activation)
    encoded = tokenizer(has_types=True)("a b", TEXTS[3], truncation=True, max_length=30, return_tensors="pt")
    logits = model(**encoded).logits
    scores = vectors(start(tmp_path), [TextPrompt("a b", pair=TEXTS[3])], "score", truncate_prompt_tokens=30)
    assert_close(scores, logits if activation else logits.sigmoid())


def test_a_long_text_is_cut_only_when_asked(bert):
    model, engine, folder = bert
    fits, long, huge = text_of(18), text_of(18) + " z", text_of(18) + " z" * 10**6
    errors = [output.outputs[0].error for output in outputs_of(engine, [fits, long, huge])]
    assert errors[0] is None
    assert errors[1].startswith("the text has 21 tokens, and the model takes 20; set truncate_prompt_tokens")
    assert "2000035 characters" in errors[2]
    expected = normalize(states_of(model, fits).mean(0, keepdim=True)).expand(3, -1)
    assert_close(vectors(engine, [fits.upper(), long, huge], truncate_prompt_tokens=-1), expected)
    assert outputs_of(engine, ["a b c"], truncate_prompt_tokens=4)[0].prompt_token_ids == [0, 4, 5, 2]
    assert len(outputs_of(start(folder, max_model_len=40), [long])[0].prompt_token_ids) == 21


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("a", {"task": "classify"}, "is an embedding model, so it cannot classify"),
        ("a", {"dimensions": 49}, "have 48"),
        ("a", {"prompt_name": "query"}, "has no prompt named 'query'; it has none"),
        ("a", {"truncate_prompt_tokens": 21}, "the model takes 20"),
        ("a", {"truncate_prompt_tokens": 1}, "special tokens already fill"),
        (TokensPrompt([]), {}, "empty"),
        (TokensPrompt([4, 30]), {}, "outside the vocabulary"),
    ],
)
def test_a_bad_request_fails_with_its_cause(bert, prompt, params, message):
    assert message in outputs_of(bert[1], [prompt], **params)[0].outputs[0].error


def test_each_kind_of_model_refuses_the_other_task(bert, tiny):
    (output,) = run(bert[1], [Request(TextPrompt("a"), SamplingParams(n=2))])
    assert ["is an embedding model, so it cannot generate" in each.error for each in output.outputs] == [True, True]
    assert "is a generative model, so it cannot embed" in outputs_of(tiny, ["a"])[0].outputs[0].error


def test_another_pooling_makes_a_folder_another_model(tmp_path):
    identities = []
    for mode in ("mean", "cls"):
        save_pooler(tmp_path, files=modules({"pooling_mode": mode}))
        identities.append(identify(EngineConfig(model=str(tmp_path))))
    assert identities[0].differences(identities[1]) == ["the model's config differs"]


def test_an_aborted_request_does_not_run(bert):
    engine = bert[1]
    engine.add(7, Request(TextPrompt("a"), pooling=PoolingParams(task="embed")))
    engine.abort(7)
    assert (engine.step(), engine.busy) == ([], False)


@pytest.mark.parametrize(
    ("saved", "arguments", "message"),
    [
        ({"files": modules(MEAN, "LSTM")}, {}, "the sentence-transformers module 2_LSTM"),
        ({"files": modules({})}, {}, "must name a pooling mode"),
        ({"files": {"modules.json": [{"type": "Pooling", "path": "../x"}]}}, {}, "outside the model"),
        ({"position_embedding_type": "relative_key"}, {}, "relative position embeddings"),
        ({"model_type": "roberta"}, {"max_model_len": 300}, "context is 298 tokens"),
        ({}, {"enable_lora": True}, "no adapters"),
    ],
)
def test_a_model_that_would_give_wrong_vectors_is_refused(tmp_path, saved, arguments, message):
    save_pooler(tmp_path, **saved)
    with pytest.raises(InputError, match=message):
        start(tmp_path, **arguments)
