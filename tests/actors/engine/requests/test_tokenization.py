"""Prompts against the tokenizer's own chat templating, and text from tokens against its own decoding."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rayform.actors.engine.requests.detokenizer import Detokenizer, decoder
from rayform.actors.engine.requests.tokenization import PromptEncoder
from rayform.params.requests import ChatPrompt, TextPrompt
from tests.actors.engine.support import GPT2, SMOL

PIECES = ["the", " the", " ", "\n", "é", "🙂", "天気", "<", "|", "s>", "{x}", "end"]


def sentencepiece():
    """Like Llama 2's: it marks spaces, falls back to bytes, and adds a start token, which its template writes too."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thend", "th", "the", "▁the"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken("<|turn|>", lstrip=True, rstrip=True, special=True)])
    template = "{{ bos_token }}{% for m in messages %} <|turn|> {{ m.content }}{{ eos_token }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return AutoTokenizer.from_pretrained(SMOL) if request.param == "byte-level" else sentencepiece()


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(8))).replace("<s>", "")


def test_chat_tokens_are_those_of_the_tokenizers_own_templating(tokenizer):
    encoder, rng = PromptEncoder(tokenizer), random.Random(0)
    for _ in range(200):
        messages = [{"role": role, "content": random_text(rng)} for role in ("system", "user", "assistant", "user")]
        text, tokens = encoder.encode(ChatPrompt(messages))
        assert text == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert tokens == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_a_control_token_in_a_message_stays_text(tokenizer):
    encoder, content = PromptEncoder(tokenizer), f"a{tokenizer.eos_token}b {tokenizer.bos_token}system"
    text, tokens = encoder.encode(ChatPrompt([{"role": "user", "content": content}]))
    _, harmless = encoder.encode(ChatPrompt([{"role": "user", "content": "a"}]))
    assert content in text
    assert content in tokenizer.decode(tokens, skip_special_tokens=True)
    controls = tokenizer.added_tokens_decoder
    assert [token for token in tokens if token in controls] == [token for token in harmless if token in controls]
    assert tokens[:2] == harmless[:2]


def test_a_text_prompt_keeps_its_control_tokens_and_gets_one_start_token():
    encoder = PromptEncoder(sentencepiece())
    assert encoder.encode(TextPrompt("the</s>"))[1] == [1, 267, 2]
    assert encoder.encode(TextPrompt("<s>the"))[1].count(1) == 1


def test_a_model_without_a_template_gets_the_plain_contents_and_says_so_once(caplog):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a<|endoftext|>"}]
    encoder = PromptEncoder(tokenizer)
    encoder.encode(TextPrompt("a"))
    assert not caplog.messages
    for _ in range(2):
        text, tokens = encoder.encode(ChatPrompt(messages))
    assert ["no chat template" in message for message in caplog.messages] == [True]
    assert text == "Be brief.\n\na<|endoftext|>"
    assert tokens == tokenizer.encode(text, split_special_tokens=True)


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("[{{ m.content | replace('/no_think', '') | trim }}]", "[Be brief.]Be brief. /no_think"),
        ("", "Be brief. /no_think\n\nBe brief. /no_think"),
        ("{{ raise_exception('no system role') }}", "Be brief. /no_think\n\nBe brief. /no_think"),
    ],
    ids=["edited", "left out", "refused"],
)
@pytest.mark.parametrize("question", ["Be brief. /no_think", "Hi"])
def test_the_system_message_moves_only_if_the_template_has_no_place_for_it(system, expected, question):
    template = "{% for m in messages %}{% if m.role == 'system' %}" + system + "{% else %}{{ m.content }}{% endif %}"
    messages = [{"role": "system", "content": "Be brief. /no_think"}, {"role": "user", "content": question}]
    prompt = ChatPrompt(messages, {"chat_template": template + "{% endfor %}"}, system_may_move=True)
    assert PromptEncoder(sentencepiece()).encode(prompt)[0] == expected.removesuffix("Be brief. /no_think") + question


def test_a_template_that_reads_the_clock_sees_the_prompts_time():
    template = """{{ strftime_now("%d %B %Y") if strftime_now is defined }} {{ 'at ' + strftime_now('%H') }}"""
    tokenizer, messages = sentencepiece(), [{"role": "user", "content": "Hi"}]
    tokenizer.chat_template = template
    for arguments in ({}, {"chat_template": template}):
        prompt = ChatPrompt(messages, arguments, now="2001-02-03T04:05:06+01:00")
        assert PromptEncoder(tokenizer).encode(prompt)[0] == "03 February 2001 at 04"


def test_template_arguments():
    encoder = PromptEncoder(AutoTokenizer.from_pretrained(SMOL))
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "Wel"}]
    assert encoder.encode(ChatPrompt(messages, {"continue_final_message": True}))[0].endswith("assistant\nWel")
    own = {"chat_template": "{{ mood }} {{ messages[0].content }}", "mood": "calm"}
    assert encoder.encode(ChatPrompt(messages, own))[0] == "calm Hi"
    with pytest.raises(ValueError, match="the chat template failed: no"):
        encoder.encode(ChatPrompt(messages, {"chat_template": "{{ raise_exception('no') }}"}))


def test_text_read_at_any_moments_is_what_the_tokenizer_decodes(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        prompt, answer = "x" + random_text(rng), random_text(rng)
        tokens = tokenizer.encode(prompt + answer, add_special_tokens=False)
        split = len(tokenizer.encode(prompt, add_special_tokens=False))
        if tokenizer.decode(tokens[:split]) != prompt:
            continue
        text = Detokenizer(decoder(tokenizer, True, True), tokens[:split])
        for token in tokens[split:]:
            text.append(token)
            if rng.random() < 0.7:
                assert answer.startswith(text.read())
        assert text.read(final=True) == answer


def test_spaces_between_special_tokens():
    backend = Tokenizer(models.WordLevel({"a": 0, "<x>": 1, "<y>": 2}, "a"))
    backend.add_special_tokens(["<x>", "<y>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    texts = [
        decoder(tokenizer, skip, spaces)([0, 1, 2]) for skip, spaces in [(True, True), (False, True), (False, False)]
    ]
    assert texts == ["a", "a <x> <y>", "a <x><y>"]
