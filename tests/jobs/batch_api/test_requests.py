"""What the engines are asked, for a request's body."""

import json

import pytest

from rayform import CompletionOutput, RequestOutput, SamplingParams
from rayform.jobs.batch_api.lines import Line
from rayform.jobs.batch_api.requests import BodyReader
from rayform.jobs.batch_api.responses import Responder
from rayform.jobs.batch_api.settings import BatchSettings
from rayform.params.config import EngineConfig
from tests.jobs.batch_api.support import chat, completion, schema_format
from tests.jobs.support import data_url, png

SCHEMA = {"type": "object", "properties": {"a": {"const": None}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]


def read(request, **defaults):
    engine = EngineConfig(model="m", seed=3)
    settings = BatchSettings(input_file="", output_file="", engine=engine, chat_template_kwargs={"a": 1, "b": 1})
    line = Line(1, "", request["custom_id"], 0, request["url"], request["body"])
    return BodyReader(settings, SamplingParams(**defaults), "2031-01-02T00:00:00").read(line)[0]


def test_a_field_that_is_absent_or_null_has_the_models_default_or_openais():
    [request] = read(chat("a", temperature=None, top_p=0.5, user="u", stream=True), temperature=0.6, top_p=0.9)
    assert request.params == SamplingParams(temperature=0.6, top_p=0.5, max_tokens=None, seed=3)
    assert read(completion("a"))[0].params.max_tokens == 16
    assert read(chat("a", max_completion_tokens=7), max_tokens=99)[0].params.max_tokens == 7
    assert read(chat("a", extra_body={"top_k": 5}, logit_bias={"9": -100}))[0].params.logit_bias == {9: -100}


def test_only_requests_with_a_seed_share_their_noise():
    requests = [*read(completion("a", ["x", "x"])), *read(completion("b", "x"))]
    assert len({request.salt for request in requests}) == 3
    assert [(each.params.seed, each.salt) for each in read(completion("a", ["x", [1]], seed=8))] == [(8, 0)] * 2


@pytest.mark.parametrize(
    ("body", "constraint"),
    [
        ({"response_format": schema_format(SCHEMA)}, {"json": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"response_format": {"type": "text"}, "guided_regex": "a+"}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a"], "json": None}}, {"choice": ["a"]}),
        (
            {"guided_json": SCHEMA, "structured_outputs": {"finish_within_max_tokens": True}},
            {"json": SCHEMA, "finish_within_max_tokens": True},
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, {"json": SCHEMA}),
        ({"tools": TOOLS[:1], "tool_choice": "required"}, {"json": SCHEMA}),
        ({"tools": TOOLS, "tool_choice": "none"}, None),
    ],
)
def test_constraints(body, constraint):
    expected = SamplingParams(structured_outputs=constraint).structured_outputs
    assert read(chat("a", **body))[0].params.structured_outputs == expected


def test_a_chat_has_its_images_and_the_arguments_of_its_template():
    image = {"type": "image_url", "image_url": {"url": data_url(png("red")), "detail": "low"}}
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": [image]}]
    [request] = read(chat("a", messages=messages, chat_template_kwargs={"b": 2}, reasoning_effort="low"))
    assert request.prompt.messages == [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "image"}]},
    ]
    assert request.prompt.images == [png("red")]
    assert request.prompt.template_arguments == {"a": 1, "b": 2, "reasoning_effort": "low", "enable_thinking": True}


def test_no_reasoning_effort_turns_thinking_off():
    assert read(chat("a", reasoning_effort="none"))[0].prompt.template_arguments["enable_thinking"] is False
    [request] = read(chat("a", reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}))
    assert request.prompt.template_arguments["enable_thinking"] is True


def test_token_ids_and_reasoning_are_returned_as_asked():
    def body_for(request):
        line = Line(1, "", "a", 0, request["url"], request["body"])
        settings = BatchSettings(input_file="", output_file="", engine=EngineConfig(model="m"))
        _, reply = BodyReader(settings, SamplingParams(), "2031-01-02T00:00:00").read(line)
        sample = CompletionOutput(0, "yes", [7, 8], finish_reason="stop", valid=True, reasoning="hm")
        result = Responder(None, 9).result(line, "m", reply, [RequestOutput("0", "?", [5], [sample], finished=True)])
        return json.loads(result.text)["response"]["body"]

    assert "token_ids" not in json.dumps(body_for(chat("a")))
    body = body_for(chat("a", return_token_ids=True))
    [choice] = body["choices"]
    assert (body["prompt_token_ids"], choice["token_ids"], choice["message"]["reasoning"]) == ([5], [7, 8], "hm")
    [choice] = body_for(completion("a", return_token_ids=True))["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([5], [7, 8])
    [choice] = body_for(chat("a", return_token_ids=True, logprobs=True, include_reasoning=False))["choices"]
    assert (choice["token_ids"], choice["logprobs"], "reasoning" in choice["message"]) == (None, None, False)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (chat("a", temprature=0), "did you mean 'temperature'"),
        (chat("a", temperature="hot"), "temperature must be"),
        (chat("a", messages=[]), "messages must be"),
        (chat("a", top_logprobs=2), "top_logprobs needs logprobs"),
        (chat("a", logprobs=5), "logprobs must be True or False"),
        (chat("a", modalities=["audio"]), "modalities is not supported"),
        (chat("a", tools=TOOLS), "tool_choice 'auto' is not supported"),
        (chat("a", tools=TOOLS, tool_choice={"function": {"name": "h"}}), "no tool is named 'h'"),
        (chat("a", response_format={"type": "json_schema", "schema": SCHEMA}), "lacks its schema"),
        (chat("a", response_format={"type": "xml"}), "the type of response_format"),
        (chat("a", response_format=schema_format(SCHEMA), guided_regex="a"), "set only one"),
        (chat("a", response_format=schema_format(SCHEMA), structured_outputs={"json": {}}), "set only one"),
        (completion("a", best_of=3), "best_of is not supported"),
        (completion("a", None), "prompt must be"),
        (completion("a", [1, "x"]), "prompt must be"),
        (completion("a", ["x"] * 200, n=100), "20,000 choices"),
    ],
)
def test_refusals(request_, cause):
    with pytest.raises(ValueError, match=cause):
        read(request_)
