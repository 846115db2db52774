"""A reasoning model thinks freely, and its constraint starts after the thinking."""

import pytest

from tests.actors.engine.support import complete, encode, save_tiny, script, start

COUNT = {"json": {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}}
TURN = "<|im_start|>user\nyes<|im_end|>\n<|im_start|>assistant\n"
EARLIER_TURN = f"{TURN}<think>no</think>no<|im_end|>\n"


@pytest.fixture(scope="module", params=["qwen3", "deepseek_r1"])
def engine(tiny_folder, request):
    return start(tiny_folder, reasoning_parser=request.param)


def run(engine, prompt, wanted, **fields):
    return complete(engine, prompt, logits_processors=script(encode(engine, wanted)), **{"max_tokens": 60} | fields)


@pytest.mark.parametrize("history", ["", EARLIER_TURN])
@pytest.mark.parametrize(
    ("ending", "wanted", "reasoning"),
    [
        ("<think>\n", 'the answer\n</think>{"count": 4}', "the answer"),
        ("<think>\n\n</think>\n\n", '{"count": 4}', None),
        ("", '<think>\nthe answer\n</think>{"count": 4}', "the answer"),
        ("", '{"count": 4}', None),
    ],
    ids=["opened", "closed", "model-opens", "model-answers"],
)
def test_thinking_is_kept_apart(engine, history, ending, wanted, reasoning):
    sample = run(engine, history + TURN + ending, wanted, structured_outputs=COUNT)
    assert (sample.reasoning, sample.text, sample.parsed) == (reasoning, '{"count": 4}', {"count": 4})


@pytest.mark.parametrize("ending", ["", "<think>\n\n</think>\n\n"])
def test_free_text_without_thinking_is_constrained(engine, ending):
    sample = run(engine, TURN + ending, "the answer", structured_outputs={"regex": "[0-9]{2}"})
    assert (sample.reasoning, sample.valid) == (None, True)


def test_without_a_constraint_the_text_is_still_the_answer_alone(engine):
    sample = run(engine, TURN, "<think>yes\n\nno</think>\n\nthe answer\n\nis", stop="\n\n")
    assert (sample.reasoning, sample.text, sample.stop_reason) == ("yes\n\nno", "the answer", "\n\n")


def test_tokens_spent_on_thinking_give_no_answer(engine):
    sample = run(engine, TURN, "<think>" + " the" * 20, max_tokens=8, structured_outputs={"regex": "[0-9]*"})
    assert (sample.finish_reason, sample.text, sample.valid, sample.parsed) == ("length", "", False, None)
    assert "while thinking" in sample.error


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize(("ending", "opening"), [("<think>", ""), ("", "<think>")])
def test_the_budget_ends_the_thinking(engine, budget, ending, opening):
    wanted, constraint = opening + " answer" * 50, {"choice": ["yes", "no"]}
    sample = run(engine, TURN + ending, wanted, thinking_token_budget=budget, structured_outputs=constraint)
    assert (sample.reasoning, sample.valid) == (" answer" * budget, True)


def test_finishing_within_max_tokens_ends_the_thinking_too(engine):
    constraint = COUNT | {"finish_within_max_tokens": True}
    sample = run(engine, TURN, "<think>" + " answer" * 50, max_tokens=20, structured_outputs=constraint)
    assert sample.reasoning.startswith(" answer")
    assert (sample.valid, sample.finish_reason, len(sample.token_ids)) == (True, "length", 20)


def test_a_model_that_ends_while_thinking_still_answers(engine):
    sample = run(engine, TURN, "<think>yes<|im_end|>", structured_outputs={"choice": ["yes", "no"]})
    assert (sample.reasoning, sample.valid) == ("yes", True)


@pytest.mark.parametrize("ending", ["", "<think>"])
def test_choices_are_scored_after_the_thinking(engine, ending):
    constraint = {"choice": ["yes", "no"], "score_choices": True}
    sample = complete(engine, TURN + ending, temperature=0, thinking_token_budget=4, structured_outputs=constraint)
    assert sample.text == max(sample.probabilities, key=sample.probabilities.get)
    assert sample.reasoning is not None or not ending


def test_a_tokenizer_without_the_markers_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a tokenizer with the tokens <think>"):
        start(save_tiny(tmp_path), reasoning_parser="qwen3")
