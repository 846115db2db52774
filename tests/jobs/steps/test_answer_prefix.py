"""The text that starts the model's turn: in the steps, and in the engine with and without thinking."""

import json

import pyarrow as pa
import pytest

from rayform import RequestOutput, SamplingParams, StructuredOutputsParams
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.jobs.steps.answer_prefix import CHOICE_PREFIX
from rayform.params.config import EngineConfig
from rayform.params.requests import ChatPrompt, Request
from tests.actors.engine.support import complete, encode, reference_logits, reference_model, save_tiny, script, start
from tests.jobs.steps.support import answer_table, requests_of

LABELS = ["yes", "yes no", "the"]
CHOICE = {"structured_outputs": {"choice": LABELS}}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)


class InProcess:
    def __init__(self, engine):
        self.engine, self.outputs = engine, []

    def run(self, requests, expected=None):
        for position, request in enumerate(requests):
            constraint, vocabulary = request.params.structured_outputs, self.engine.vocabulary
            self.engine.add(
                position, request, 0, constraint and Constraint(compile_grammar(constraint, vocabulary), vocabulary)
            )
            while self.engine.busy:
                self.outputs += (outputs := self.engine.step())
                yield from outputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), extra_tokens=["<think>", "</think>"])


def test_only_a_choice_has_the_default_and_examples_get_it_too():
    def request(**task):
        task = {"prompt": "{text}", "examples": [{"text": "a", "answer": "yes"}]} | task
        [made] = requests_of({"text": ["b"]}, task, defaults={"answer_prefix": CHOICE_PREFIX})
        return made.prompt.answer_prefix, made.prompt.messages[1]["content"]

    assert request(sampling_params=CHOICE) == (CHOICE_PREFIX, f'{CHOICE_PREFIX}yes"')
    assert request(sampling_params=CHOICE, answer_prefix="") == request() == ("", "yes")
    assert request(answer_prefix="So: ") == ("So: ", "So: yes")


def test_a_labels_score_runs_from_the_prefix_to_the_closing_quote(folder):
    client, params = InProcess(start(folder)), {"structured_outputs": {"choice": LABELS, "score_choices": True}}
    task = {"prompt": "{text}", "sampling_params": params, "chat_template_kwargs": {"chat_template": TEMPLATE}}
    [row] = answer_table(
        client, pa.table({"text": ["the answer"]}), EngineConfig(model=str(folder)), **task
    ).to_pylist()
    vocabulary, prompt = client.engine.vocabulary, client.outputs[0].prompt_token_ids
    assert vocabulary.decode(prompt).endswith(f"assistant\n{CHOICE_PREFIX}")
    scores = []
    for tokens in (vocabulary.spell(f'{label}"'.encode()) for label in LABELS):
        logprobs = reference_logits(reference_model(folder), prompt + tokens)[len(prompt) - 1 :].log_softmax(-1)
        scores.append(sum(logprobs[place, token].item() for place, token in enumerate(tokens)))
    expected = logprobs.new_tensor(scores).softmax(0).tolist()
    assert dict(row["probabilities"]) == pytest.approx(dict(zip(LABELS, expected, strict=True)), rel=1e-3)
    assert row["parsed"] == row["generated_text"] == LABELS[expected.index(max(expected))]
    assert row["confidence"] == pytest.approx(max(expected), rel=1e-3)


def test_a_max_tokens_that_just_fits_the_label_still_does(folder):
    params = {"max_tokens": 2, "structured_outputs": {"choice": ["yes", "no"], "score_choices": True}}
    task = {"prompt": "{text}", "sampling_params": params, "chat_template_kwargs": {"chat_template": TEMPLATE}}
    table = answer_table(InProcess(start(folder)), pa.table({"text": ["a"]}), EngineConfig(model=str(folder)), **task)
    assert table["parsed"][0].as_py() in ("yes", "no")


@pytest.mark.parametrize("constraint", [None, StructuredOutputsParams(choice=["yes", "no"])])
@pytest.mark.parametrize(
    ("ending", "wanted", "thought"),
    [("<think>\n", "the</think>", "the"), ("", "<think>the</think>", "the"), ("<think>\n\n</think>\n\n", "", None)],
    ids=["opened", "the model opens", "closed"],
)
def test_the_prefix_comes_after_any_thinking(folder, constraint, ending, wanted, thought):
    client = InProcess(engine := start(folder, reasoning_parser="qwen3"))
    lead = engine.vocabulary.spell(b"\n\n") + engine.vocabulary.spell(b"is: ") if thought else []
    tokens = encode(engine, wanted) + lead + encode(engine, "no<|im_end|>")
    params = SamplingParams(max_tokens=30, structured_outputs=constraint, logits_processors=script(tokens))
    prompt = ChatPrompt(
        [{"role": "user", "content": "a"}], {"chat_template": f"{TEMPLATE[:-1]}{ending}\n"}, answer_prefix="is: "
    )
    [output] = client.run([Request(prompt, params)])
    assert isinstance(output, RequestOutput)
    [sample] = output.outputs
    assert (sample.reasoning, sample.text, sample.valid) == (thought, "no", True)
    assert engine.vocabulary.decode(output.prompt_token_ids + sample.token_ids).endswith("\n\nis: no")


@pytest.mark.parametrize(
    ("constraint", "kind", "names"),
    [
        ({"choice": [True, False]}, pa.bool_(), ["true", "false"]),
        ({"choice": [1, 10]}, pa.int64(), ["1", "10"]),
        ({"choice": [1, 0.5]}, pa.float64(), ["1", "0.5"]),
        ({"json": {"type": "boolean"}}, pa.bool_(), ["true", "false"]),
        ({"json": {"$ref": "#/$defs/a", "$defs": {"a": {"enum": ["yes", "no"]}}}}, pa.string(), ["yes", "no"]),
    ],
)
@pytest.mark.parametrize("calibrate", [False, True])
def test_booleans_numbers_and_enums_are_scored_and_keep_their_type(folder, constraint, kind, names, calibrate):
    params = {"structured_outputs": constraint | {"score_choices": True}}
    task = {"prompt": "{text}", "sampling_params": params, "chat_template_kwargs": {"chat_template": TEMPLATE}}
    texts, config = pa.table({"text": ["the " * count for count in range(8)]}), EngineConfig(model=str(folder))
    table = answer_table(InProcess(start(folder)), texts, config, calibrate=calibrate, **task)
    assert table["parsed"].type == kind
    for row in table.to_pylist(maps_as_pydicts="strict"):
        assert list(row["probabilities"]) == names and row["confidence"] == max(row["probabilities"].values())
        best = max(names, key=row["probabilities"].get)
        assert row["parsed"] == (best if kind == pa.string() else json.loads(best))


def test_a_request_keeps_the_type_of_its_choice_and_mixed_kinds_are_refused(folder):
    assert complete(start(folder), "the", structured_outputs={"choice": [True, False]}).parsed in (True, False)
    for bad in (
        {"choice": [True, 1]},
        {"choice": ["a", 1]},
        {"choice": [float("nan")]},
        {"json": {}, "score_choices": True},
    ):
        with pytest.raises(ValueError, match="choice"):
            StructuredOutputsParams(**bad)
