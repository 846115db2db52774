"""vLLM's spellings of images, as far as the requests that `LLM` hands to its cluster."""

import argparse
import dataclasses
import json
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

from rayform import LLM, CompletionOutput, EngineArgs, RequestOutput, SamplingParams
from rayform.actors.engine.images.decoding import decode
from rayform.cluster.packing import pack
from rayform.params import wire
from rayform.params.config import EngineConfig
from tests.jobs.media.support import DATA_URL, PNG
from tests.support.pictures import noise

TEXT = {"type": "text", "text": "Which colour?"}


class Echo:
    """In place of a deployment. An answer's `parsed` is the prompt as a worker gets it."""

    def __init__(self, config):
        self.config, self.client = config, self

    def run(self, requests, expected):
        for each in enumerate(requests):
            submission, attached, failures = pack([each], expected)
            yield from failures
            for position, body, *_ in submission.requests:
                request = wire.decode_body(body, None, [file.reference for file in attached.get(position, ())])
                sample = CompletionOutput(0, "", [], finish_reason="stop", parsed=request.prompt)
                yield RequestOutput(str(position), "", [], [sample], finished=True)


@pytest.fixture
def llm(monkeypatch, tmp_path):
    checkpoint = SimpleNamespace(tokenizer=SimpleNamespace(chat_template=None))
    monkeypatch.setattr("rayform.actors.engine.models.checkpoint.Checkpoint", lambda _: checkpoint)
    monkeypatch.setattr("rayform.jobs.api.llm.Deployment", Echo)
    (tmp_path / "a.png").write_bytes(PNG)
    return LLM("stub", allowed_local_media_path=tmp_path, limit_mm_per_prompt={"image": 2, "video": 0})


def sent(outputs):
    return [output.outputs[0].parsed for output in outputs]


def shown(prompt):
    assert all(np.array_equal(decode(data)[0], noise()) for data in prompt.images)
    return len(prompt.images)


def test_prompts_take_one_image_or_a_list_and_options_by_key(llm):
    image = Image.fromarray(noise())
    prompts = [
        {"prompt": "a", "multi_modal_data": {"image": image}, "multi_modal_uuids": {"image": "x"}},
        {"prompt_token_ids": [1], "multi_modal_data": {"image": [image, PNG]}, "mm_processor_kwargs": {"a": 2}},
        {"prompt": "a", "multi_modal_data": {}},
        "a",
    ]
    for method in (llm.generate, llm.stream):
        arrived = sent(method(prompts, mm_processor_kwargs={"a": 1, "b": 1}))
        assert [shown(prompt) for prompt in arrived] == [1, 2, 0, 0]
        assert [prompt.processor_options for prompt in arrived] == [{"a": 1, "b": 1}, {"a": 2, "b": 1}, {}, {}]


def test_every_spelling_of_a_part_gives_the_same_conversation(llm, tmp_path):
    image = Image.fromarray(noise())
    parts = [
        {"type": "image_url", "image_url": {"url": DATA_URL, "detail": "auto"}, "uuid": "x"},
        {"type": "image_url", "image_url": {"url": (tmp_path / "a.png").as_uri()}},
        {"type": "image_pil", "image_pil": image},
        {"type": "input_image", "image_url": DATA_URL},
        {"image_url": DATA_URL},
        {"image_pil": image},
        {"type": "image", "image": image},
        {"type": "image", "path": tmp_path / "a.png"},
        {"type": "image", "base64": DATA_URL.partition(",")[2]},
    ]
    chats = [[{"role": "user", "content": [part, TEXT]}] for part in parts]
    for prompt in sent(llm.chat(chats, mm_processor_kwargs={"a": 1}, chat_template_content_format="openai")):
        assert prompt.messages == [{"role": "user", "content": [{"type": "image"}, TEXT]}]
        assert (shown(prompt), prompt.processor_options) == (1, {"a": 1})
    assert chats[2][0]["content"][0]["image_pil"] is image


@pytest.mark.parametrize(
    "part", [{"type": "image_url", "image_url": {"url": DATA_URL}}, {"type": "image", "image": {"bytes": PNG}}]
)
def test_conversations_as_tables_store_them(llm, part):
    chats = [[{"role": "user", "content": content}] for content in ([part, TEXT, part], [TEXT])]
    table = pa.table({"chat": chats})
    columns = [table["chat"], table.to_pandas()["chat"], pl.from_arrow(table)["chat"], datasets.Dataset(table)["chat"]]
    if part["type"] == "image_url":
        columns.append(pd.Series(map(json.dumps, chats)))
    for column in (*columns, table["chat"].to_pylist()):
        first, second = sent(llm.chat(column))
        assert [each["type"] for each in first.messages[0]["content"]] == ["image", "text", "image"]
        assert (shown(first), shown(second)) == (2, 0)


def test_a_bad_image_fails_its_own_request(llm, tmp_path):
    images = [PNG, tmp_path / "gone.png", None, [PNG] * 3, tmp_path.parent / "a.png", PNG]
    prompts = [{"prompt": "a", "multi_modal_data": {"image": image}} for image in images]
    outputs = llm.generate(prompts, SamplingParams(n=2))
    causes = ["no such file", "is null", "limit_mm_per_prompt allows 2", "not under allowed_local_media_path"]
    for output, cause in zip(outputs[1:5], causes, strict=True):
        assert [cause in sample.error for sample in output.outputs] == [True, True]
    assert [shown(prompt) for prompt in sent(outputs[::5])] == [1, 1]
    with pytest.raises(ValueError, match=r"^the image is null$"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": None}}]}])


def test_images_are_read_only_shortly_before_their_turn(llm, tmp_path):
    outputs = llm.stream([{"prompt": "a", "multi_modal_data": {"image": tmp_path / "a.png"}}] * 200)
    assert next(outputs).outputs[0].error is None
    (tmp_path / "a.png").unlink()
    assert sum(output.outputs[0].error is None for output in outputs) <= 32


def test_the_engine_arguments_come_through_engine_args_and_its_flags():
    flags = [
        "--model",
        "m",
        "--limit-mm-per-prompt",
        '{"image": {"count": 4}}',
        "--allowed-media-domains",
        "A.test",
        "::1",
    ]
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(flags))
    config = EngineConfig.from_arguments(**dataclasses.asdict(args))
    assert (config.max_images, config.allowed_media_domains) == (4, ("a.test", "::1"))
    assert EngineConfig(model="m", allowed_local_media_path="", allowed_media_domains=None) == EngineConfig(model="m")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("limit_mm_per_prompt", value) for value in (4, {"images": 4}, {"image": -1})),
        *(("mm_processor_kwargs", value) for value in ("a", {"a": object()})),
        ("allowed_local_media_path", ["a"]),
        *(("allowed_media_domains", [value]) for value in ("https://a.test/?hush", "*.a.test", "a.test:80", "")),
    ],
)
def test_a_bad_engine_argument_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name) as caught:
        EngineConfig(model="m", **{name: value})
    assert "hush" not in str(caught.value)
