"""`LLM.embed`, `score` and batch files through the driver, on a tiny encoder."""

import base64
import contextlib
import json
import math

import numpy as np
import pyarrow as pa
import pytest
import ray.data
import torch
from openai.types import CreateEmbeddingResponse

from rayform import LLM, EmbeddingRequestOutput, InputError, PoolingParams, SamplingParams, StructuredOutputsParams
from rayform.jobs.batch_api import runner
from rayform.jobs.batch_api.settings import BatchSettings
from tests.actors.engine.pooling.support import save_pooler, states_of, text_of
from tests.jobs.batch_api.support import chat, write_requests

TEXTS = ["a b c", "d", text_of(30)]
LONG = text_of(400)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("encoder")


@pytest.fixture(scope="module")
def expected(folder):
    model = save_pooler(folder)
    return torch.stack([states_of(model, text).mean(0) for text in TEXTS]).numpy()


@pytest.fixture(scope="module")
def llm(private_ray, folder, expected):
    with LLM(folder, runner="pooling", cpus_per_replica=1) as llm:
        yield llm


def test_embed_gives_vllms_outputs_in_order(llm, expected):
    outputs = llm.embed(TEXTS, use_tqdm=False)
    assert isinstance(outputs[0], EmbeddingRequestOutput)
    assert (outputs[0].prompt_token_ids, outputs[0].outputs.hidden_size) == ([0, 4, 5, 6, 2], 48)
    np.testing.assert_allclose([output.outputs.embedding for output in outputs], expected, atol=1e-4)
    assert llm.embed({"prompt_token_ids": [0, 4, 5, 6, 2]})[0].outputs == outputs[0].outputs
    each = [PoolingParams(dimensions=size) for size in (1, 2, 3)]
    assert [output.outputs.hidden_size for output in llm.embed(TEXTS, pooling_params=each)] == [1, 2, 3]


def test_a_long_text_fails_alone_unless_it_may_be_cut(llm, caplog):
    short, long = llm.embed(["a", LONG])
    assert (short.error, long.outputs.embedding) == (None, [])
    assert "402 tokens" in long.error
    assert long.error in caplog.text
    assert len(llm.embed(LONG, truncate_prompt_tokens=-1)[0].prompt_token_ids) == 300
    assert len(llm.embed(LONG, tokenization_kwargs={"truncate_prompt_tokens": 9})[0].prompt_token_ids) == 9


def test_an_embedding_model_scores_by_cosine(llm, expected):
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    *scores, failed = [output.outputs.score for output in llm.score(TEXTS[0], [*TEXTS, LONG])]
    np.testing.assert_allclose(scores, unit @ unit[0], atol=1e-4)
    assert math.isnan(failed)
    with pytest.raises(InputError, match="got 2 for 3"):
        llm.score(TEXTS[:2], TEXTS)


def test_other_tasks_are_refused_in_one_line(llm):
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    for call in (lambda: llm.generate("a"), lambda: llm.generate("a", choice), lambda: llm.classify("a")):
        with pytest.raises(InputError, match=r"^\S+ is an embedding model, so it cannot \w+; for that, use .*$"):
            call()


def test_a_batch_file_gets_openais_embeddings(llm, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "Deployment", lambda *_: contextlib.nullcontext(llm._deployment))
    bodies = [{"input": TEXTS}, {"input": TEXTS[1], "encoding_format": "base64", "dimensions": 5}]
    bodies += [{"input": ["a", LONG]}, {"input": []}, {"input": "a", "temperature": 0}]
    lines = [{"custom_id": str(number), "url": "/v1/embeddings", "body": body} for number, body in enumerate(bodies)]
    write_requests(source := tmp_path / "in.jsonl", [*lines, chat("chat")])
    target = tmp_path / "out.jsonl"
    runner.run_batch(BatchSettings(input_file=str(source), output_file=str(target), engine=llm._config))
    listed, encoded, *failed = map(json.loads, target.read_text().splitlines())
    response = CreateEmbeddingResponse.model_validate(listed["response"]["body"], strict=True)
    np.testing.assert_allclose([each.embedding for each in response.data], expected, atol=1e-4)
    assert response.usage.prompt_tokens == 5 + 3 + 32
    vector = np.frombuffer(base64.b64decode(encoded["response"]["body"]["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(vector, expected[1, :5], atol=1e-4)
    for line, cause in zip(failed, ["402 tokens", "input must be", "temperature", "cannot generate"], strict=True):
        assert cause in line["error"]["message"]


def test_a_dataset_gets_the_column_embedding(llm, expected):
    rows = llm.map_dataset(ray.data.from_arrow(pa.table({"text": [*TEXTS, LONG]})), embed="{text}")
    vectors = {row["text"]: row["embedding"] for row in rows.take_all()}
    assert vectors[LONG] is None
    np.testing.assert_allclose([vectors[text] for text in TEXTS], expected, atol=1e-4)
