"""Each family's markers, whether they are one token, several or plain text, with all that follows thinking."""

import functools
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from transformers import AutoTokenizer

from rayform import SamplingParams
from rayform.actors.engine.models.thinking import suited_parser
from rayform.actors.engine.requests.sample import Sample
from rayform.params.reasoning import REASONING_PARSERS
from rayform.sampling_params import RequestOutputKind
from tests.actors.engine.support import (
    complete,
    encode,
    generate,
    reference_logits,
    reference_model,
    save_tiny,
    script,
    start,
)

pytestmark = pytest.mark.sweep

TURN = "<|im_start|>user\nyes<|im_end|>\n<|im_start|>assistant\n"
COUNT = {"json": {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}}
SCORED = {"choice": ["yes", "no", "the answer is yes"], "score_choices": True}
THINK = ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
TAGS = [*THINK, *HARMONY, "<|channel>", "<channel|>", "[THINK]", "[/THINK]"]
# Tokens that reach across an end of a plain marker, as those of Olmo 3's tokenizer do.
STRADDLING = [".</", ">\n\n", '>{"', ">the"]
FINAL = "<|channel|>final<|message|>"


class Family(NamedTuple):
    opening: str
    closing: str
    separator: str = ""
    header: str = ""


FAMILIES = {
    "qwen3": Family("<think>", "</think>", "\n\n"),
    "glm45": Family("\n<think>", "</think>", "\n"),
    "gemma4": Family("<|channel>thought\n", "<channel|>"),
    "mistral": Family("[THINK]", "[/THINK]"),
    "openai_gptoss": Family("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{FINAL}", header=FINAL),
    "olmo3": Family("<think>", "</think>", "\n\n"),
    "granite": Family("Here is my thought process:", "\n\nHere is my response:", "\n\n"),
}
every_family = pytest.mark.parametrize(("name", "family"), FAMILIES.items(), ids=FAMILIES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    tagged, plain = (save_tiny(tmp_path_factory.mktemp("tiny"), extra_tokens=extra) for extra in (TAGS, STRADDLING))
    return {name: plain if name in ("olmo3", "granite") else tagged for name in REASONING_PARSERS}


@pytest.fixture(scope="module")
def engines(folders):
    return functools.cache(lambda name: start(folders[name], reasoning_parser=name))


def run(engine, prompt, wanted, **fields):
    return complete(engine, prompt, logits_processors=script(encode(engine, wanted)), **{"max_tokens": 99} | fields)


@every_family
@pytest.mark.parametrize("opener", ["model", "prompt"])
def test_thinking_is_kept_apart_from_the_answer(engines, name, family, opener):
    engine, earlier = engines(name), f"{TURN}{family.opening}no{family.closing}no<|im_end|>\n"
    ending, opening = (family.opening, "") if opener == "prompt" else ("", family.opening)
    prompt, thought = earlier + TURN + ending, f"{opening}is 1 < 2 天.{family.closing}"
    wanted = f"{thought}{family.separator}the answer<|im_end|>"
    free = run(engine, prompt, wanted)
    assert (free.reasoning, free.text, free.token_ids) == ("is 1 < 2 天.", "the answer", encode(engine, wanted))
    bound = run(engine, prompt, thought + '{"count": 4}', structured_outputs=COUNT | {"finish_within_max_tokens": True})
    assert (bound.reasoning, bound.valid, bound.text[:9]) == ("is 1 < 2 天.", True, '{"count":')


@every_family
def test_an_answer_needs_no_thinking(engines, name, family):
    engine, closed = engines(name), family.opening + family.closing + family.separator
    for ending, header in [("", family.header), (closed, "")]:
        free = run(engine, TURN + ending, f"{header}the answer<|im_end|>")
        bound = run(engine, TURN + ending, header + '{"count": 4}', structured_outputs=COUNT)
        assert (free.reasoning, free.text, bound.reasoning, bound.parsed) == (None, "the answer", None, {"count": 4})


@every_family
def test_a_budget_or_an_end_token_closes_the_thinking(engines, name, family):
    engine, choice = engines(name), {"choice": ["yes", "no"]}
    spent = run(engine, TURN, family.opening + " answer" * 50, thinking_token_budget=3, structured_outputs=choice)
    ended = run(engine, TURN, family.opening + " answer" * 3 + "<|im_end|>", structured_outputs=choice)
    for sample in (spent, ended):
        assert (sample.reasoning, sample.valid) == (" answer" * 3, True)
        written = engine._inputs._tokenizer.decode(sample.token_ids)
        assert written == f"{family.opening}{' answer' * 3}{family.closing}{sample.text}<|im_end|>"


@every_family
@pytest.mark.parametrize("constraint", [COUNT, SCORED], ids=["json", "scored"])
def test_an_answer_finishes_within_any_max_tokens(engines, name, family, constraint):
    engine, finishing = engines(name), constraint | {"finish_within_max_tokens": True}
    scored = constraint is SCORED  # It takes no logits processor, so the prompt has to open the thinking.
    wishes = None if scored else script(encode(engine, family.opening + " answer" * 80))
    fields = {"seed": 0, "logits_processors": wishes, "structured_outputs": finishing}
    params = [SamplingParams(max_tokens=limit, **fields) for limit in range(1, 70, 3)]
    samples = [output.outputs[0] for output in generate(engine, [TURN + family.opening * scored] * 23, params)]
    valid = [sample.valid for sample in samples]
    assert valid == sorted(valid)
    assert (valid[-1], bool(samples[-1].reasoning)) == (True, True)
    for sample, own in zip(samples, params, strict=True):
        assert len(sample.token_ids) <= own.max_tokens
        assert sample.valid or "max_tokens leaves" in sample.error


@every_family
def test_being_cut_off_in_a_marker_is_no_answer(engines, name, family):
    engine = engines(name)
    fields = {"thinking_token_budget": 1, "structured_outputs": {"regex": "[0-9]*"}}
    fields["logits_processors"] = script(encode(engine, " answer"))
    params = [SamplingParams(max_tokens=1 + room, **fields) for room in range(len(encode(engine, family.closing)))]
    for output in generate(engine, [TURN + family.opening] * len(params), params):
        assert (output.outputs[0].valid, "while thinking" in output.outputs[0].error) == (False, True)


def expected_probabilities(engine, folder, prompt):
    model, scores = reference_model(folder), []
    for label in SCORED["choice"]:
        tokens = encode(engine, label)
        logprobs = reference_logits(model, prompt + tokens).log_softmax(-1)[len(prompt) - 1 :]
        scores.append(logprobs[range(len(tokens)), tokens].sum())
    return pytest.approx(dict(zip(SCORED["choice"], torch.stack(scores).softmax(0).tolist(), strict=True)), rel=1e-3)


@every_family
def test_choices_are_scored_where_the_model_would_write_them(engines, folders, name, family):
    engine, fields = engines(name), {"temperature": 0, "max_tokens": 60, "structured_outputs": SCORED}
    prompt = encode(engine, TURN + family.opening)
    sample = complete(engine, prompt, thinking_token_budget=2, **fields)
    context = prompt + sample.token_ids[:2] + encode(engine, family.closing + family.separator)
    assert sample.probabilities == expected_probabilities(engine, folders[name], context)
    assert prompt + sample.token_ids == context + encode(engine, sample.text + "<|im_end|>")

    closed = prompt + encode(engine, family.closing)
    for ending in ([], encode(engine, family.separator)):
        expected = expected_probabilities(engine, folders[name], closed + encode(engine, family.separator))
        assert complete(engine, closed + ending, **fields).probabilities == expected


@every_family
def test_choices_are_scored_there_too_when_the_model_closes_its_thinking(engines, folders, name, family, monkeypatch):
    engine, take = engines(name), Sample.take
    wanted = encode(engine, f"{family.opening}no{family.closing}{family.separator}")
    # Scoring takes no logits processor, so the wanted tokens stand in for those that were drawn.
    monkeypatch.setattr(Sample, "take", lambda sample, _, logprobs: take(sample, wanted[len(sample.output)], logprobs))
    sample = complete(engine, TURN, max_tokens=99, structured_outputs=SCORED)
    assert sample.probabilities == expected_probabilities(engine, folders[name], encode(engine, TURN) + wanted)
    assert (sample.reasoning, sample.token_ids[: len(wanted)], sample.valid) == ("no", wanted, True)


def test_the_chat_template_says_what_separates_the_answer(tmp_path):
    """As Nemotron's, it has a line break after thinking and none after an empty pair of markers."""
    tokenizer = AutoTokenizer.from_pretrained(folder := save_tiny(tmp_path, extra_tokens=THINK))
    tokenizer.chat_template = (
        "{% for m in messages %}<think>{{ m.reasoning_content }}</think>"
        "{{ '\n' if m.reasoning_content }}{{ m.content }}{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    engine = start(folder, reasoning_parser="qwen3")
    thought = complete(engine, TURN + "<think>", thinking_token_budget=0, structured_outputs=SCORED)
    assert thought.token_ids == encode(engine, f"</think>\n{thought.text}<|im_end|>")
    direct = complete(engine, TURN + "<think></think>", structured_outputs=SCORED)
    assert direct.token_ids == encode(engine, f"{direct.text}<|im_end|>")


@every_family
def test_a_stream_shows_no_part_of_a_marker(engines, name, family):
    engine = engines(name)
    wishes = script(encode(engine, f"{family.opening}1 </ 2\n天{family.closing}{family.separator}yes 天<|im_end|>"))
    params = SamplingParams(max_tokens=99, logits_processors=wishes, output_kind=RequestOutputKind.DELTA)
    deltas = [output.outputs[0] for output in generate(engine, [TURN], params, stream=True)]
    assert "".join(delta.reasoning or "" for delta in deltas) == "1 </ 2\n天"
    assert "".join(delta.text for delta in deltas) == "yes 天"
    assert sum(bool(delta.reasoning) for delta in deltas) > 2


def test_text_that_only_starts_like_a_marker_is_the_answer(engines):
    engine = engines("granite")
    assert run(engine, TURN, "Here is my cat<|im_end|>").text == "Here is my cat"
    assert run(engine, TURN, "Here is my cat", max_tokens=len(encode(engine, "Here is"))).text == "Here is"
    other = run(engine, TURN, "Here's my thought process:\nno\nHere's my response:\nyes<|im_end|>")
    assert (other.reasoning, other.text) == ("no", "yes")


def test_a_token_may_reach_past_a_plain_closing(engines):
    engine, prompt = engines("olmo3"), TURN + "<think>"
    assert run(engine, prompt, "no.</think>the answer<|im_end|>").text == "the answer"
    bound = run(engine, prompt, "no.</think>the", structured_outputs={"regex": "[0-9]"})
    assert (bound.reasoning, bound.valid) == ("no.", True)
    assert engine._inputs._tokenizer.decode(bound.token_ids) == f"no.</think>{bound.text}<|im_end|>"


def test_a_plain_marker_in_the_users_turn_opens_nothing(engines):
    sample = run(engines("olmo3"), TURN.replace("yes", "<think>"), "no<|im_end|>")
    assert (sample.reasoning, sample.text) == (None, "no")


def test_the_other_messages_of_gpt_oss(engines):
    engine, analysis, following = (
        engines("openai_gptoss"),
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
    )
    json_header = "<|channel|>final <|constrain|>json<|message|>"
    twice = run(engine, TURN, f"{analysis}a{following}{analysis}b{following}{json_header}1<|im_end|>")
    assert (twice.reasoning, twice.text) == ("a\nb", "1")
    call = run(engine, TURN, f"{analysis}a{following}<|channel|>commentary to=f<|message|>1<|im_end|>")
    assert (call.reasoning, "commentary to=f" in call.text) == ("a", True)
    halfway = run(engine, TURN, f"{analysis}a<|end|>", thinking_token_budget=2, structured_outputs={"choice": ["1"]})
    assert halfway.token_ids[:-2] == encode(engine, f"{analysis}a{following}{FINAL}")


@pytest.mark.parametrize("extra", [" json", "<|constrain|>json", " <|constrain|>yaml 1.2"])
def test_all_before_the_message_tag_is_the_header(engines, extra):
    engine, header = engines("openai_gptoss"), f"<|channel|>final{extra}<|message|>"
    thought = f"<|channel|>analysis{extra}<|message|>a<|end|><|start|>assistant"
    sample = run(engine, TURN, f"{thought}{header}1<|im_end|>")
    assert (sample.reasoning, sample.text) == ("a", "1")
    bound = run(engine, TURN + header, "1", structured_outputs={"choice": ["1", "2"]})
    assert bound.token_ids == encode(engine, "1<|im_end|>")
    unended = run(engine, TURN, "<|channel|>final yes<|im_end|>")
    assert (unended.finish_reason, unended.text[-3:]) == ("stop", "yes")


@pytest.mark.parametrize(
    ("template", "tagged", "name"),
    [
        ("{{ '<think>' if enable_thinking }}", True, "qwen3"),
        ("{{ '<think>' }}", False, "olmo3"),
        ("[gMASK]<think></think>", True, "glm45"),
        ("[gMASK]{{ '<think>' if clear_thinking }}", True, "glm47"),
        ("<\uff5cAssistant\uff5c><think>", True, "deepseek_r1"),
        ("{% if not thinking is defined %}<\uff5cAssistant\uff5c></think>{% endif %}", True, "deepseek_v3"),
        ("{{ '<think></think>' if truncate_history_thinking }}", True, "nemotron_v3"),
        ("<|channel>thought\\n<channel|>", True, "gemma4"),
        ("<|start|>assistant<|channel|>analysis<|message|>", True, "openai_gptoss"),
        ("[THINK]a draft[/THINK]", True, "mistral"),
        ("after 'Here is my thought process:'", False, "granite"),
        ({"default": "{{ messages }}", "tool_use": "<think>"}, True, "qwen3"),
        ("{{ messages }}<|end|>", True, None),
        (None, True, None),
    ],
)
def test_the_parser_that_suits_a_template(folders, template, tagged, name):
    tokenizer = AutoTokenizer.from_pretrained(folders["qwen3" if tagged else "olmo3"])
    tokenizer.chat_template = template
    assert suited_parser(tokenizer) == name


def test_finding_the_parser_needs_no_torch():
    code = "import sys, rayform.actors.engine.models.thinking; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
