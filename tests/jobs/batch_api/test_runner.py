"""Batch files on one stub engine, which echoes its prompts."""

import contextlib
import gzip
import json
import subprocess
import sys
from unittest import mock

import msgspec
import pytest

from rayform.cluster.deployment import Deployment
from rayform.jobs.batch_api import runner
from rayform.jobs.batch_api.journal import Journal, open_journal
from rayform.jobs.batch_api.lines import Line
from rayform.jobs.batch_api.requests import Reply
from rayform.jobs.batch_api.responses import Responder
from rayform.jobs.batch_api.settings import BatchSettings
from rayform.params.config import EngineConfig
from rayform.params.outputs import CompletionOutput, RequestOutput
from tests.jobs.batch_api.support import chat, completion, read_results, write_requests
from tests.jobs.support import MODEL
from tests.support.stub import Stub, prompt_text

ENGINE = EngineConfig(model=MODEL, cpus_per_replica=1)


def answer(request, seed, sample):
    return "adapted" if request.adapter else prompt_text(request)


@pytest.fixture(scope="module")
def deployment(private_ray):
    from rayform.actors.engine.models import checkpoint

    with (
        Deployment(ENGINE, Stub(answer=answer)) as deployment,
        mock.patch.object(runner, "Deployment", lambda *_: contextlib.nullcontext(deployment)),
        mock.patch.object(checkpoint, "Checkpoint", return_value=checkpoint.Checkpoint(ENGINE)),
    ):
        yield deployment


@pytest.fixture
def run(deployment, tmp_path):
    def run(lines=None, **settings):
        if lines is not None:
            write_requests(tmp_path / "in.jsonl", lines)
        files = {"input_file": str(tmp_path / "in.jsonl"), "output_file": str(tmp_path / "out.jsonl")}
        return runner.run_batch(BatchSettings(**files | {"engine": ENGINE} | settings), use_tqdm=False)

    run.results = lambda: read_results((tmp_path / "out.jsonl").read_text())
    return run


@contextlib.contextmanager
def interrupted_after(count):
    record, left = Journal.record, iter(range(count, -1, -1))

    def record_some(*arguments):
        if not next(left):
            raise KeyboardInterrupt
        record(*arguments)

    with mock.patch.object(Journal, "record", record_some), pytest.raises(KeyboardInterrupt):
        yield


def test_every_line_has_its_result_in_order_and_a_bad_one_fails_alone(run, tmp_path):
    bad = [
        (b'{"custom_id": "cut", "body": {"mess', "cut", "invalid_json_line"),
        ('{"custom_id": "latin", "x": "é"}'.encode("cp1252"), "latin", "invalid_json_line"),
        (chat("half", "\ud83d"), "half", "invalid_json_line"),
        (b"[" * 100_000, None, "invalid_json_line"),
        (chat(None), None, "invalid_custom_id"),
        (chat("first"), "first", "duplicate_custom_id"),
        (chat("get") | {"method": "GET"}, "get", "invalid_method"),
        (chat("url") | {"url": "/v1/moderations"}, "url", "invalid_url"),
        (chat("body") | {"body": "{}"}, "body", "invalid_request"),
        (chat("field", top_p=7), "field", "invalid_request"),
        (chat("regex", guided_regex="("), "regex", "invalid_request"),
        (completion("token", [10**30]), "token", "invalid_request"),
        (completion("engine", ["fine", "!fail"]), "engine", "invalid_request"),
        (chat("model", model="other"), "model", "model_not_found"),
    ]
    tally = run([chat("first"), *(line for line, _, _ in bad), b"  ", chat(7, "Zoë\u2028", model=MODEL)])
    (_, first), *failures, (last_id, last) = run.results()
    assert [(custom_id, error.code) for custom_id, error in failures] == [case[1:] for case in bad]
    assert [error.line for _, error in failures] == list(range(2, 16))
    assert (first.choices[0].message.content, last_id, last.choices[0].message.content) == ("Hi", 7, "Zoë\u2028")
    assert next(tally.lines()) == "16 requests: 2 answered, 14 failed"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_choices_usage_and_tool_calls(run):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    run([completion("a", ["x", "yz"], n=2, echo=True), chat("b", "{}", tools=[tool], tool_choice="required")])
    (_, plain), (_, call) = run.results()
    assert [(choice.index, choice.text) for choice in plain.choices] == [(0, "xx"), (1, "xx"), (2, "yzyz"), (3, "yzyz")]
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens, plain.usage.total_tokens) == (3, 6, 9)
    [made] = call.choices[0].message.tool_calls
    assert (made.function.name, made.function.arguments, call.choices[0].message.content) == ("f", "{}", None)


def test_an_answer_that_is_not_valid_is_never_passed_off_as_complete():
    def result(finish_reason):
        sample = CompletionOutput(0, "[1, 1]", [1], finish_reason=finish_reason, error="items repeat")
        outputs = [RequestOutput("0", "", [1], [sample], finished=True)]
        return read_results(Responder(None, 0).result(Line(1, "", "a", 0), "m", Reply(None), outputs).text)[0][1]

    assert (result("stop").code, result("stop").message) == ("invalid_answer", "the answer is not valid: items repeat")
    assert result("length").choices[0].finish_reason == "length"


def test_which_model_answers(run, tmp_path, caplog):
    run([chat("a", model="elsewhere"), chat("b", model="elsewhere")])
    assert [result.model for _, result in run.results()] == [MODEL] * 2
    assert "the requests name the model 'elsewhere'" in caplog.text

    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    run(
        [chat(name, model=name) for name in ("second", "tuned", "elsewhere")],
        engine=msgspec.structs.replace(ENGINE, enable_lora=True),
        served_model_names=("first", "second"),
        lora_modules={"tuned": str(tmp_path)},
    )
    *answers, (_, error) = run.results()
    assert [(each.model, each.choices[0].message.content) for _, each in answers] == [
        ("first", "Hi"),
        ("tuned", "adapted"),
    ]
    assert error.code == "model_not_found"


def test_a_run_resumes_even_after_an_edit_and_reads_only_a_window_ahead(run, deployment, tmp_path):
    lines = [chat(str(number), f"text {number}") for number in range(3000)]
    (tmp_path / "out.jsonl").write_text("earlier")
    with mock.patch.object(runner.Call, "of", side_effect=runner.Call.of) as read, interrupted_after(100):
        run(lines)
    assert read.call_count < 1500
    assert (tmp_path / "out.jsonl").read_text() == "earlier"
    with pytest.raises(ValueError, match=r"seed was 0\. Run it as before, or pass --overwrite"):
        run(engine=msgspec.structs.replace(ENGINE, seed=1))

    lines = [chat("new", "text new"), chat("0", "text 0", n=2), *lines[1:200]]
    with mock.patch.object(runner.Call, "of", side_effect=runner.Call.of) as read:
        run(lines)
    assert 101 <= read.call_count <= 150
    results = run.results()
    assert [(custom_id, each.choices[0].message.content) for custom_id, each in results] == [
        (line["custom_id"], f"text {line['custom_id']}") for line in lines
    ]
    assert len(results[1][1].choices) == 2


def test_overwrite_drops_an_unfinished_run(run):
    with interrupted_after(1):
        run([chat("a"), chat("b")], served_model_names=("old",))
    run(served_model_names=("new",), overwrite=True)
    assert [result.model for _, result in run.results()] == ["new", "new"]


def test_the_journal_has_one_owner_and_outlasts_a_kill(tmp_path):
    script = """
import sys, time, pathlib
from rayform.jobs.batch_api.journal import Line, Result, open_journal
with open_journal(pathlib.Path(sys.argv[1])) as journal:
    journal.record(Line(1, "key", "a", 0), Result("kept"))
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "journal"], stdout=subprocess.PIPE) as owner:
        try:
            owner.stdout.readline()
            with (
                pytest.raises(ValueError, match="another run is writing this output"),
                open_journal(tmp_path / "journal"),
            ):
                pass
        finally:
            owner.kill()
    with open_journal(tmp_path / "journal") as journal:
        journal.expect(Line(5, "key", "a", 0))
        assert list(journal.texts()) == ["kept"]
    assert list(tmp_path.iterdir()) == []


def test_compressed_files_from_windows(run, tmp_path):
    text = "".join(f"{json.dumps(chat(name))}\r\n" for name in "ab")
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    output = tmp_path / "new/out.jsonl.gz"
    run(input_file=str(tmp_path / "in.jsonl.gz"), output_file=str(output), output_tmp_dir=str(tmp_path / "tmp"))
    assert [custom_id for custom_id, _ in read_results(gzip.decompress(output.read_bytes()))] == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps([chat("a")]).encode(), "starts a JSON array"),
        (json.dumps(chat("a"), indent=2).encode(), "line 1 is not one JSON object"),
        (json.dumps(chat("é"), ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        (b'{"prompt": "Hi"}', "custom_id must be a string"),
    ],
)
def test_a_file_with_no_request_is_refused_whole(run, tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"has no line with a custom_id.*{cause}"):
        run([content])
    assert [file.name for file in tmp_path.iterdir()] == ["in.jsonl"]
