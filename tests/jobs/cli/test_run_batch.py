"""`rayform run-batch`: its flags, and a file on a real model."""

import json
import shlex

import jsonschema
import pytest
import torch
from transformers import AutoTokenizer

from rayform.jobs.cli.run_batch import RunBatchCommand
from rayform.params.config import EngineConfig
from tests.actors.engine.support import reference_model
from tests.jobs.batch_api.support import chat, completion, read_results, schema_format, write_requests
from tests.jobs.support import MODEL

COMMAND = f"run-batch -i in.jsonl -o out.jsonl --model {MODEL}"
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def test_flags_are_spelt_as_in_vllm(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    line = (
        "--input_file=a_b -o c --model m -tp 2 --max_model_len 99 --served-model-name x y_z --swap-space 4 --seed 5 "
        """--enable-lora --lora-modules a=org/a '{"name": "b", "path": "org/b"}' --disable-log-requests """
        "--no-enable-prefix-caching --enable-prompt-tokens-details --kv-cache-dtype=auto "
        "--async-scheduling --hf-overrides {} --max-log-len 5 -pp 1 "
        f"--chat-template {tmp_path}/t.jinja"
    )
    command = RunBatchCommand(print)
    settings = command.settings(command.make_context("run-batch", shlex.split(line)))
    assert settings.engine == EngineConfig(
        model="m", tensor_parallel_size=2, max_model_len=99, seed=5, enable_lora=True, enable_prefix_caching=False
    )
    assert (settings.input_file, settings.served_model_names) == ("a_b", ("x", "y_z"))
    assert settings.lora_modules == {"a": "org/a", "b": "org/b"}
    assert settings.chat_template_kwargs == {"chat_template": "{{ messages }}"}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--kv-cache-dtype fp8", "kv_cache_dtype is not supported as 'fp8'"),
        ("--max-modle-len 9", "--max-model-len"),
        ("stray", "stray"),
        ("--lora-modules a=b", "needs --enable-lora"),
        ("--default-chat-template-kwargs [1]", "is not a JSON object"),
        ("-i missing.jsonl", "cannot read missing.jsonl"),
        ("-o ./in.jsonl", "is the input"),
        ("-o .", "must be a regular file"),
        ("-o http://127.0.0.1/out.jsonl", "is on HTTP"),
    ],
)
def test_bad_arguments(rayform, tmp_path, more, cause):
    write_requests(tmp_path / "in.jsonl", [chat("a")])
    status, _, error = rayform(f"{COMMAND} {more}")
    assert (status, cause in error) == (2, True), error


def test_a_file_whose_requests_all_fail_is_written_and_exits_with_1(rayform, tmp_path):
    write_requests(tmp_path / "in.jsonl", [chat("a") | {"url": "/v1/moderations"}])
    assert rayform(COMMAND)[0] == 1
    assert read_results((tmp_path / "out.jsonl").read_text())[0][1].code == "invalid_url"


def test_an_empty_batch_file_leaves_the_results_and_the_journal(rayform, tmp_path):
    write_requests(tmp_path / "in.jsonl", [chat("a") | {"url": "/v1/moderations"}])
    command = f"run-batch -i in.jsonl -o out.jsonl --model {MODEL}"
    rayform(command)
    (tmp_path / "out.jsonl.journal").write_bytes(b"")
    for content in (b"", b"\xef\xbb\xbf\r\n \n"):
        (tmp_path / "in.jsonl").write_bytes(content)
        status, _, err = rayform(f"{command} --overwrite")
        assert (status, err) == (2, "error: in.jsonl has no requests\n")
        assert json.loads((tmp_path / "out.jsonl").read_text())["custom_id"] == "a"
        assert (tmp_path / "out.jsonl.journal").exists()


def test_a_file_on_a_real_model(private_ray, rayform, tmp_path):
    prompt, label = "The capital of France is", "a 🦩 by the 湖"
    requests = [
        chat("a", "Tell a long story.", max_tokens=4),
        chat("b") | {"url": "/v1/nothing"},
        chat("c", "Is ice cold?", stream=True, max_tokens=3, temperature=0, logprobs=True, top_logprobs=2),
        chat("d", "Is ice cold?", response_format=schema_format(OK)),
        chat("bytes", guided_choice=[label], logprobs=True),
        completion("plain", prompt, max_tokens=2, temperature=0, logprobs=1, echo=True),
        completion("scored", prompt, max_tokens=0, logprobs=0, echo=True),
    ]
    write_requests(tmp_path / "in.jsonl", requests)
    status, shown, _ = rayform(f"{COMMAND} --dtype float32 --max-model-len 256 --cpus-per-replica 1")
    assert (status, shown.startswith("7 requests: 6 answered")) == (0, True)
    results = dict(read_results((tmp_path / "out.jsonl").read_text()))
    assert list(results) == [request["custom_id"] for request in requests]
    assert 1 <= results["a"].usage.completion_tokens <= 4
    assert "/v1/nothing" in results["b"].message
    jsonschema.validate(json.loads(results["d"].choices[0].message.content), OK)
    spelt = b"".join(bytes(token.bytes) for token in results["bytes"].choices[0].logprobs.content)
    assert spelt.decode().removesuffix("<|im_end|>") == label

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), reference_model(MODEL)

    @torch.inference_mode()
    def logprobs(tokens):
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    asked = tokenizer.apply_chat_template(requests[2]["body"]["messages"], add_generation_prompt=True)["input_ids"]
    values, likeliest = logprobs(asked)[-1].topk(2)
    [choice] = results["c"].choices
    assert results["c"].usage.prompt_tokens == len(asked)
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert [each.token for each in choice.logprobs.content[0].top_logprobs] == list(map(tokenizer.decode, likeliest))
    assert [each.logprob for each in choice.logprobs.content[0].top_logprobs] == pytest.approx(
        values.tolist(), abs=1e-3
    )

    [plain], [scored] = results["plain"].choices, results["scored"].choices
    tokens = tokenizer.encode(plain.text)
    expected = [0, *logprobs(tokens)[range(len(tokens) - 1), tokens[1:]].tolist()]
    assert plain.text.startswith(f"{prompt} Paris")
    assert plain.logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
    for token, offset in zip(plain.logprobs.tokens, plain.logprobs.text_offset, strict=True):
        assert plain.text.startswith(token, offset)
    assert (scored.text, results["scored"].usage.completion_tokens) == (prompt, 0)
    assert scored.logprobs.token_logprobs == pytest.approx(expected[:-2], abs=1e-3)
