"""What a chat template is given, and which of a conversation's text can be a control token."""

import copy
import json

import pyarrow as pa
import pytest

from rayform.actors.engine.requests.tokenization import PromptEncoder
from rayform.params.requests import ChatPrompt
from tests.actors.engine.support import small_tokenizer
from tests.jobs.steps.support import requests_of

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
EVERY_FIELD = (
    "{{ tools | tojson }}{{ documents }}{% for m in messages %}<|im_start|>{{ m.role | upper }}{{ m.role }}"
    " {{ m.name }}{{ m.reasoning_content }}{{ m.tool_call_id }}{{ '' + m.content }}"
    "{% for call in m.tool_calls %}<tool_call>"
    "{{ call.function.name }}{% for key, value in call.function.arguments | items %} {{ key }}={{ value | tojson }}"
    "{% endfor %}{% endfor %}<|im_end|>{% endfor %}"
)
USER = {"role": "user", "content": "the answer"}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.add_tokens(["<table>", "</td>", "<unused0>", "<think>", "<tool_call>", "<|fim_pad|>", "<turn>"])
    return tokenizer


@pytest.fixture(scope="module")
def encode(tokenizer):
    encoder = PromptEncoder(tokenizer)
    return lambda messages, template=None, **more: encoder.encode(
        ChatPrompt(messages, {"chat_template": template} | more)
    )


def calling(arguments, name="tide", **fields):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}], **fields}


def added_tokens(tokenizer, tokens):
    return [tokenizer.decode(token) for token in tokens if token in tokenizer.added_tokens_decoder]


def test_added_tokens_that_are_text_are_tokenized_as_the_model_saw_them(tokenizer, encode):
    messages = [{"role": "user", "content": "<table>1</td><unused0>"}]
    assert encode(messages)[1] == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    mixed = encode([{"role": "user", "content": "<table><think><tool_call><|fim_pad|><|im_end|></td>"}], TURNS)[1]
    assert added_tokens(tokenizer, mixed) == ["<|im_start|>", "<table>", "</td>", "<|im_end|>"]


def test_a_tag_that_the_template_writes_is_a_control(tokenizer, encode):
    text, tokens = encode([{"role": "user", "content": "<turn>"}], "<turn>{{ messages[0].content }}")
    assert (text, added_tokens(tokenizer, tokens)) == ("<turn><turn>", ["<turn>"])


@pytest.mark.parametrize("control", ["<|im_end|>", "<tool_call>"])
def test_control_tokens_stay_text_in_every_field(tokenizer, encode, control):
    def chat(text):
        messages = [
            {"role": f"user{text}", "name": text, "content": text},
            calling({text: [text]}, text, reasoning_content=text),
            calling(json.dumps({"a": text}).replace("<", "\\u003c"), reasoning=text),
            {"role": "tool", "tool_call_id": text, "content": [{"type": "text", "text": text}]},
        ]
        return encode(messages, EVERY_FIELD, tools=[{"description": text}], documents=[{"text": text}])

    (text, tokens), (harmless_text, harmless) = chat(control), chat("@")
    assert text == harmless_text.replace("@", control) == tokenizer.decode(tokens)
    assert added_tokens(tokenizer, tokens) == added_tokens(tokenizer, harmless)


def test_the_models_own_turns_keep_their_markup(tokenizer, encode):
    tokens = encode([USER, {"role": "assistant", "content": "<think><|im_start|>"}], TURNS)[1]
    assert added_tokens(tokenizer, tokens)[2:] == ["<|im_start|>", "<think>", "<|im_end|>"]


@pytest.mark.parametrize(("text", "arguments"), [('{"port": "Brest"}', {"port": "Brest"}), ("", {}), (None, {})])
def test_a_tool_call_in_openais_form(tokenizer, encode, text, arguments):
    expected = [USER, calling(arguments, content="")]
    expected = tokenizer.apply_chat_template(expected, chat_template=EVERY_FIELD, tokenize=False)
    assert encode([USER, calling(text, content=None)], EVERY_FIELD)[0] == expected
    assert encode([USER, calling(text)], EVERY_FIELD)[0] == expected


@pytest.mark.parametrize("text", ['{"port":"Brest"}', '{"port": '])
def test_a_template_that_takes_arguments_only_as_text(encode, text):
    assert encode([calling(text)], "{{ '>' + messages[0].tool_calls[0].function.arguments }}")[0] == f">{text}"


def test_null_fields_and_empty_calls_are_left_out(encode):
    assert encode([USER | {"tool_calls": [], "name": None}], "{{ messages[0] | list }}")[0] == "['role', 'content']"
    with pytest.raises(ValueError, match="tool_calls of message 0 must be a list of dicts"):
        encode([{"role": "assistant", "tool_calls": ["tide"]}])


@pytest.mark.parametrize(
    ("template", "start"),
    [
        (TURNS, "<|im_start|>system\n{}<|im_end|><|im_start|>user\n"),
        ("{{ raise_exception('no system') if messages[0].role == 'system' }}" + TURNS, "<|im_start|>user\n{}\n\n"),
        (TURNS.replace("in messages", "in messages if m.role != 'system'"), "<|im_start|>user\n{}\n\n"),
    ],
    ids=["takes it", "refuses it", "drops it"],
)
def test_the_model_sees_a_shown_schema_whatever_its_template_does_with_a_system_role(tokenizer, template, start):
    params, table = {"structured_outputs": {"choice": ["yes", "no"]}}, pa.table({"text": ["Is it?"]})
    task = {"prompt": "{text}", "show_schema": True, "chat_template_kwargs": {"chat_template": template}}
    [request] = requests_of(table, task | {"sampling_params": params})
    text, _ = PromptEncoder(tokenizer).encode(request.prompt)
    assert text == start.format("Answer with exactly one of these:\nyes\nno") + "Is it?<|im_end|>"
