"""The LLM class, with a real model."""

import dataclasses
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray.data

from rayform import LLM, ConstraintError, EngineArgs, SamplingParams, StructuredOutputsParams
from rayform.sampling_params import RequestOutputKind
from tests.support.clusters import wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=4)
PROMPT = "The capital of France is"
CHAT = [{"role": "user", "content": "Is ice cold?"}]


@pytest.fixture(scope="module")
def llm(private_ray):
    args = EngineArgs(MODEL, dtype="float32", max_model_len=1024, cpus_per_replica=1, swap_space=4, quantization=None)
    with LLM.from_engine_args(args) as llm:
        yield llm


def text_of(outputs):
    return [output.outputs[0].text for output in outputs]


def test_resetting_the_prefix_cache(llm):
    llm.generate(PROMPT, GREEDY)
    assert llm.generate(PROMPT, SamplingParams(max_tokens=1))[0].num_cached_tokens > 0
    assert llm.reset_prefix_cache() is True
    assert llm.generate(PROMPT, GREEDY)[0].num_cached_tokens == 0


def test_all_forms_of_a_prompt_give_the_same_answer(llm):
    tokens = llm.get_tokenizer().encode(PROMPT)
    forms = [PROMPT, tokens, np.array(tokens), {"prompt": PROMPT}, {"prompt_token_ids": tokens}]
    outputs = [*llm.generate(forms, GREEDY), *(llm.generate(form, GREEDY)[0] for form in forms)]
    assert [output.prompt_token_ids for output in outputs] == [tokens] * 10
    assert {text.split()[0].strip(".") for text in text_of(outputs)} == {"Paris"}
    first = int(outputs[0].request_id)
    assert [output.request_id for output in outputs] == [str(first + index) for index in range(10)]
    assert llm.generate([]) == llm.chat([]) == []


def test_outputs_come_in_the_order_of_the_prompts_each_by_its_own_params(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (6, 1, 3)]
    before = [each.clone() for each in params]
    outputs = llm.generate([PROMPT] * 4, [*params, None], tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert [len(output.outputs[0].token_ids) for output in outputs[:3]] == [6, 1, 3]
    assert [len(output.prompt_token_ids) for output in outputs] == [2] * 4
    assert params == before


def test_chat_applies_the_template_and_its_options(llm):
    def prompt(messages, **options):
        return llm.chat(messages, SamplingParams(max_tokens=1), **options)[0].prompt

    assert prompt(CHAT) == llm.get_tokenizer().apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert prompt([CHAT], add_generation_prompt=False).endswith("cold?<|im_end|>\n")
    assert prompt([*CHAT, {"role": "assistant", "content": "It is"}], continue_final_message=True).endswith("It is")
    template = "{{ mood }} {{ messages[0].content }}"
    assert prompt(CHAT, chat_template=template, chat_template_kwargs={"mood": "Calm:"}) == "Calm: Is ice cold?"


def test_a_template_that_is_set_on_the_tokenizer_applies(llm, monkeypatch):
    def prompt(**options):
        return llm.chat(CHAT, SamplingParams(max_tokens=1), **options)[0].prompt

    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", "Q: {{ messages[0].content }} A:")
    assert (prompt(), prompt(chat_template="Own")) == ("Q: Is ice cold? A:", "Own")
    monkeypatch.undo()
    assert prompt().startswith("<|im_start|>")


def test_tool_calls_in_openais_form_that_pandas_has_read(llm, tmp_path):
    calls = [{"function": {"name": "tide", "arguments": json.dumps({"port": port})}} for port in ("Brest", "Cork")]
    chat = [*CHAT, {"role": "assistant", "content": None, "tool_calls": calls}]
    pd.DataFrame({"chat": [chat]}).to_parquet(tmp_path / "chats.parquet")
    column = pd.read_parquet(tmp_path / "chats.parquet")["chat"]
    template = (
        "{% for m in messages %}{{ '|' + m.content }}{% for call in m.tool_calls %}"
        "{% for pair in call.function.arguments.items() %} {{ pair | join('=') }}{% endfor %}{% endfor %}{% endfor %}"
    )
    for form in (chat, column, list(column), column[0]):
        [output] = llm.chat(form, SamplingParams(max_completion_tokens=1), chat_template=template)
        assert (output.prompt, len(output.outputs[0].token_ids)) == ("|Is ice cold?| port=Brest port=Cork", 1)


def test_an_output_can_be_written_as_json(llm):
    [output] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=1, logprobs=1))
    written = json.loads(json.dumps(output, default=vars))
    assert written == json.loads(json.dumps(dataclasses.asdict(output)))
    assert [entry["decoded_token"] for entry in written["outputs"][0]["logprobs"][0].values()] == [" Paris"]


def test_a_constrained_answer_is_valid_and_parsed(llm):
    schema = {"type": "object", "properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}
    params = SamplingParams(n=2, structured_outputs=StructuredOutputsParams(json=schema))
    samples = [sample for output in llm.chat([CHAT, CHAT], params) for sample in output.outputs]
    assert [(sample.valid, type(sample.parsed["cold"])) for sample in samples] == [(True, bool)] * 4
    assert llm.stats().forced_tokens > 0


def test_logits_processors_run_on_the_worker(llm):
    token = 1234

    def favour(output_ids, logits):
        logits[token + len(output_ids)] = 1e4
        return logits

    [output] = llm.generate(PROMPT, SamplingParams(max_tokens=3, logits_processors=[favour]))
    assert output.outputs[0].token_ids == [1234, 1235, 1236]


def test_deltas_add_up_to_the_answer(llm):
    params = SamplingParams(temperature=0, max_tokens=4, output_kind=RequestOutputKind.DELTA)
    deltas = list(llm.stream(PROMPT, params))
    assert ["".join(text_of(deltas))] == text_of(llm.generate(PROMPT, GREEDY))
    assert [output.finished for output in deltas] == [False, False, False, True]


def test_leaving_a_stream_frees_its_request(llm):
    before = llm.stats().generated_tokens
    for _ in llm.stream(PROMPT, SamplingParams(max_tokens=1000, ignore_eos=True)):
        break

    def runs_alone():
        start = llm.stats().generated_tokens
        llm.generate(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        return llm.stats().generated_tokens - start == 4

    wait_for(runs_alone)
    assert llm.stats().generated_tokens - before < 1000


def test_threads_get_their_own_seeded_answers(llm):
    def answer(seed):
        return text_of(llm.generate(PROMPT, SamplingParams(seed=seed, max_tokens=6), use_tqdm=False))[0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, range(4)))
    assert together == [answer(seed) for seed in range(4)]
    assert len(set(together)) > 1


def test_a_failed_request_is_logged_and_only_all_failing_raises(llm, caplog):
    long, short = llm.generate(["a 1 " * 1000, PROMPT], GREEDY)
    assert (long.outputs[0].finish_reason, short.outputs[0].valid) == ("error", True)
    [(_, level, message)] = caplog.record_tuples
    assert (level, message) == (
        logging.WARNING,
        f"1 of 2 requests failed; the first is number 0: {long.outputs[0].error}",
    )
    with pytest.raises(ValueError, match="1024"):
        llm.generate("a 1 " * 1000)
    with pytest.raises(ConstraintError, match="all 2 requests failed"):
        llm.generate([PROMPT] * 2, SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")))


def test_the_progress_bar_can_be_turned_off(llm, capsys):
    llm.generate([PROMPT] * 2, GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate([PROMPT] * 2, GREEDY)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "arguments", "options", "message"),
    [
        ("generate", ["a"], {"lora_request": object()}, "lora_request is not supported"),
        ("generate", ["a"], {"priority": [1]}, "priority is not supported"),
        ("generate", ["a"], {"tokenization_kwargs": {"padding": True}}, "padding.* is not supported"),
        ("generate", [{"prompt": "a", "multi_modal_data": {"audio": b"a"}}], {}, "audio.* is not supported"),
        ("generate", [{"prompt": "a", "multi_modal_data": [b"a"]}], {}, "multi_modal_data must be a dict"),
        ("generate", ["a"], {"mm_processor_kwargs": {"size": object()}}, "mm_processor_kwargs must be"),
        ("generate", [{"prompt_embeds": [0.5]}], {}, "prompt_embeds is not supported"),
        ("generate", [["a", None]], {}, "each prompt must be"),
        ("generate", [[1, 2.5]], {}, "each token id"),
        ("generate", [["a", "b"], [GREEDY]], {}, "2 prompts but 1 sampling_params"),
        ("generate", ["a", {"temperature": 0}], {}, "sampling_params must be"),
        ("stream", [None], {}, "prompts must be a list"),
        ("chat", ["hello"], {}, "messages must be a list"),
        ("chat", [[["hello"]]], {}, "each message must be a dict"),
        ("chat", [CHAT], {"chat_template_content_format": "openai"}, "chat_template_content_format"),
    ],
)
def test_a_bad_or_unsupported_argument_is_refused_by_name(llm, method, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(llm, method)(*arguments, **options)


def test_a_bad_model_or_engine_argument_is_refused_in_one_line(private_ray, tmp_path):
    with pytest.raises(ValueError, match=r"^cannot load the model .*config.json$"):
        LLM(tmp_path)
    with pytest.raises(ValueError, match="kv_cache_dtype is not supported"):
        LLM(MODEL, kv_cache_dtype="fp8")


def test_a_dataset_runs_beside_the_replicas(llm):
    questions = ray.data.from_items([{"thing": thing} for thing in ("ice", "fire", "snow")])
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    kept = questions.filter(lambda row: row["thing"] != "fire")
    rows = llm.map_dataset(kept, prompt="Is {thing} cold?", sampling_params=params).take_all()
    assert sorted((row["thing"], row["valid"]) for row in rows) == [("ice", True), ("snow", True)]


def test_probabilities_keep_their_type_through_later_stages(llm, monkeypatch):
    """In the ways that the manual gives. A row that failed has none."""
    kind, template = pa.map_(pa.string(), pa.float64()), "Q: {{ messages[0].content }} A:"
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", template)
    params = {"structured_outputs": {"choice": ["hot", "cold"], "score_choices": True}}
    things = ray.data.from_arrow(pa.table({"thing": ["ice", None]}))
    answers = llm.map_dataset(things, prompt="{thing}", sampling_params=params, answer_prefix="").materialize()
    [expected] = answers.iter_batches(batch_format="pyarrow")
    assert expected["probabilities"].type == kind
    assert expected["num_input_tokens"][0].as_py() == len(llm.get_tokenizer().encode("Q: ice A:"))
    for later in (
        answers.map(lambda row: row | {"probabilities": pa.scalar(row["probabilities"], kind)}),
        answers.map_batches(lambda table: table, batch_format="pyarrow"),
    ):
        [table] = later.iter_batches(batch_format="pyarrow")
        assert table["probabilities"] == expected["probabilities"]
