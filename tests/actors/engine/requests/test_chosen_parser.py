"""The reasoning parser that a chat template brings without being asked, and the switch that turns thinking off."""

import functools

import pytest
from transformers import AutoTokenizer

from rayform.params.requests import ChatPrompt
from tests.actors.engine.support import complete, encode, save_tiny, script, start

TURN = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
OFF = "{{ '<think></think>' if enable_thinking is false }}"
OPENS = TURN + "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
HARMONY = "<|start|>user{{ messages[0].content }}<|end|><|start|>assistant{# <|channel|>analysis<|message|> #}"
TAGS = ["<think>", "</think>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
THOUGHTS = {
    "opens": "no</think>",
    "always": "no</think>",
    "optional": "<think>no</think>",
    "harmony": "<|channel|>analysis<|message|>no<|end|><|start|>assistant<|channel|>final<|message|>",
}
TEMPLATES = {"opens": OPENS, "always": TURN + "<think>", "optional": TURN + OFF, "harmony": HARMONY}
CHOICE = {"choice": ["yes", "true"]}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """By `reasoning_parser`. The model's own template opens the thinking."""
    tokenizer = AutoTokenizer.from_pretrained(folder := save_tiny(tmp_path_factory.mktemp("tiny"), extra_tokens=TAGS))
    tokenizer.chat_template = OPENS
    tokenizer.save_pretrained(folder)
    return functools.cache(lambda parser=None: start(folder, reasoning_parser=parser))


def chat(engine, kind, arguments, **fields):
    """The answer of a model that wants to think "no" and answer "yes", and what `thinks` foretells."""
    arguments = arguments | ({} if kind == "opens" else {"chat_template": TEMPLATES[kind]})
    wishes = script(encode(engine, f"{THOUGHTS[kind]}yes<|im_end|>"))
    prompt = ChatPrompt([{"role": "user", "content": "?"}], arguments)
    sample = complete(engine, prompt, max_tokens=60, logits_processors=wishes, **fields)
    return sample, engine._inputs._checkpoint.thinks(arguments)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_thinking_is_no_part_of_a_free_answer(engines, kind):
    sample, _ = chat(engines(), kind, {})
    assert (sample.reasoning, sample.text) == ("no", "yes")


@pytest.mark.parametrize(
    ("kind", "parser", "arguments", "thinks"),
    [
        *((kind, None, {}, kind != "optional") for kind in TEMPLATES),
        *((kind, None, {"enable_thinking": False}, False) for kind in TEMPLATES),
        ("optional", None, {"enable_thinking": True}, True),
        ("optional", "qwen3", {}, True),
        ("opens", "none", {}, False),
    ],
)
def test_when_a_constrained_answer_comes_after_thinking(engines, kind, parser, arguments, thinks):
    sample, foretold = chat(engines(parser), kind, arguments, structured_outputs=CHOICE)
    assert (sample.reasoning or None, sample.valid, foretold) == ("no" if thinks else None, True, thinks)


def test_thinking_that_is_turned_off_is_still_closed_before_the_answer(engines):
    engine = engines()
    sample, _ = chat(engine, "always", {"enable_thinking": False}, structured_outputs=CHOICE)
    assert engine._inputs._tokenizer.decode(sample.token_ids) == f"</think>{sample.text}<|im_end|>"


def test_without_a_parser_the_thinking_stays_in_the_text(engines):
    sample, _ = chat(engines("none"), "opens", {})
    assert (sample.reasoning, sample.text) == (None, "no</think>yes")
