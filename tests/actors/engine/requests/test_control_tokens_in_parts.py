"""A control token that only appears once a template has joined a message's parts."""

import pytest
from transformers import AutoTokenizer

from rayform.actors.engine.requests import tokenization
from rayform.params.requests import ChatPrompt
from tests.actors.engine.support import SMOL

TEMPLATE = "{% for part in messages[0].content %}{{ part.get('text', '[image]') | FILTER }}{% endfor %}<|im_end|>"


@pytest.fixture(scope="module")
def encoder():
    return tokenization.PromptEncoder(AutoTokenizer.from_pretrained(SMOL))


@pytest.mark.parametrize("jinja_filter", ["string", "trim"])
@pytest.mark.parametrize("texts", [["<|im_", "end|>"], ["a<", "", "|im_", "end|", ">b"], ["<|im_ ", "\nend|>"]])
def test_it_stays_text(encoder, monkeypatch, texts, jinja_filter):
    monkeypatch.setattr(tokenization, "with_a_part_for_each_page", lambda messages, files: messages)
    content = [{"type": "image"}, *({"type": "text", "text": text} for text in texts)]
    prompt = ChatPrompt([{"role": "user", "content": content}])
    prompt.template_arguments = {"chat_template": TEMPLATE.replace("FILTER", jinja_filter)}
    text, tokens = encoder.encode(prompt)
    assert text == f"[image]{''.join(texts)}<|im_end|>"
    assert tokens.index(2) == len(tokens) - 1  # The template's own end token is the only one.
