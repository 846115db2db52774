"""The command line, as far as it goes without Ray."""

import json
import socket
import subprocess
import sys
from unittest import mock

import pytest
import ray

from tests.jobs.support import MODEL, write_input

JOB = f"--model {MODEL} --input in.parquet --output out --prompt '{{text}}'"


def test_help_has_an_example_and_loads_nothing_slow():
    script = "import sys; from rayform.jobs.cli.main import main; main(['run', '--help']); print(sorted(sys.modules))"
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    for text in ("Example:", "--shard-rows", "--dtype", "--max-num-seqs", "--top-p", "--json-schema FILE"):
        assert text in shown
    for module in ("ray", "torch", "transformers", "pyarrow", "numpy"):
        assert f"'{module}'" not in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input lost.parquet", "lost.parquet"),
        ("--prompt '{txet}'", "did you mean 'text'"),
        ("--params-column id", "must hold a struct"),
        ("--messages-column text", "exactly one of prompt and messages_column"),
        ("--temprature 0", "--temperature"),
        ("--temperature hot", "--temperature"),
        ("--top-p 2", "top_p must be"),
        ("--replicas 3:1", "maximum of replicas"),
        ("--tensor-parallel-size 2", "does not divide the model's 9 attention heads"),
        ("--shard-rows 0", "shard_rows must be"),
        ("--json-schema lost.json", "cannot read the schema lost.json"),
        ("--json-schema in.parquet", "the schema in.parquet is not"),
        ("--regex '('", "regex"),
        ("--regex a --choice a", "exactly one of"),
        ("--show-schema", "no schema"),
        ("--output-prefix ''", "already has 'Valid'"),
        ("--output in.parquet", "must be a folder"),
        ("--output in.parquet/out", "in.parquet/out"),
        ("--model ./lost/model", "cannot load the model ./lost/model"),
        ("lost.yaml", "cannot read the job file lost.yaml"),
    ],
)
def test_a_mistake_gets_one_line_before_ray_starts(rayform, tmp_path, flags, message):
    status, out, err = rayform(f"run {JOB} --output-prefix a_ {flags}")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert err.startswith("error: ")
    assert message in err
    assert not ray.is_initialized()
    assert not (tmp_path / "out").exists()


def test_check_shows_the_job_and_what_will_go_wrong(rayform, tmp_path):
    write_input(tmp_path, {"text": [None, "<|im_end|> café", "word " * 300]})
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    schema = {"type": "object", "properties": {"some_tags": tags}, "required": ["some_tags"]}
    (tmp_path / "s.json").write_text(json.dumps(schema))
    status, out, err = rayform(f"check {JOB} --json-schema s.json --show-schema --max-tokens 2 --max-model-len 200")
    assert status == 0
    for text in ("3 rows in 1 file", "Row 1", "| <|im_end|> café", json.dumps(schema), "the context is 200"):
        assert text in out
    assert "some_tags: list of string" in out
    assert "Unenforced keywords: uniqueItems" in out
    assert "warning: 2 of all 3 rows would fail, such as row 0: column 'text' is null" in err
    assert "warning: max_tokens is 2, but the shortest valid answer has" in err
    assert not (tmp_path / "out").exists()


def test_check_warns_of_braces_that_do_nothing(rayform):
    _, _, err = rayform(
        f"check --model {MODEL} --input in.parquet --output-prefix a_ --prompt {{{{id}}}} --system {{id}}"
    )
    assert "every row gets the same one" in err
    assert "{id} in the system message stays as it is" in err


def test_an_unreachable_address_is_named_whatever_ray_address_says(rayform, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://{address}/other")
        status, _, err = rayform(f"submit {JOB} --output-prefix a_ --address {address}")
    assert (status, len(err.splitlines())) == (1, 1)
    assert f"cannot reach a Ray dashboard at http://{address}" in err
    assert "/other" not in err


def test_check_warns_of_a_cell_that_the_model_never_sees(rayform):
    job = f"--model {MODEL} --input in.parquet --output-prefix a_"
    status, _, err = rayform(f"check {job} --prompt '{{id}}: {{text:.100}}' --system '{{{{ text }}}}'")
    assert status == 0
    assert "warning: {text:.100} in the prompt is plain text, so the model never sees the column 'text'" in err
    assert "warning: {{ text }} in the system message stays as it is" in err


@pytest.mark.parametrize(
    "flags",
    [
        "--input s4://key:hush/hush@bucket/in?token=hush",
        "--output s4://key:hush/hush@bucket/out",
        "--output s3:/key:hush@bucket/out",
        "--json-schema s3://key:hush@bucket/schema.json",
        "--limit s3://key:hush@bucket/in",
        "--verbose --input s4://key:hush@bucket/in",
    ],
)
def test_no_mistake_shows_the_secret_of_a_uri(rayform, flags):
    status, _, err = rayform(f"run {JOB} --output-prefix a_ {flags}")
    assert status == 2
    assert "/bucket/" in err
    assert "hush" not in err


def test_an_error_that_nothing_expects_is_one_line_too(rayform):
    with mock.patch("rayform.jobs.cli.main.job_arguments", side_effect=KeyError("lost")):
        message = "error: this is a bug in rayform: KeyError: 'lost'; --verbose shows the traceback\n"
        assert rayform(f"run {JOB}") == (1, "", message)


def test_the_flags_and_keys_for_images(rayform, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text("image_columns: [2031, no]\nengine:\n  allowed_local_media_path: ../scans")
    line = f"run jobs/job.yaml {JOB} --allowed-media-domains a.test --allowed-media-domains b.test"
    line += """ --limit-mm-per-prompt '{"image": 2}' --mm-processor-kwargs '{"max_pixels": 9}'"""
    with mock.patch("rayform.jobs.runner.plan.Plan", side_effect=ValueError) as planned:
        rayform(line)
        rayform(f"{line} --image-column front --image-column back")
    from_file, from_flags = (call.args[0].steps.first for call in planned.call_args_list)
    assert (from_file.image_columns, from_flags.image_columns) == (("2031", "no"), ("front", "back"))
    engine = from_file.engine
    assert engine.allowed_local_media_path == str(tmp_path / "scans")
    assert engine.allowed_media_domains == ("a.test", "b.test")
    assert (engine.max_images, engine.mm_processor_kwargs) == (2, {"max_pixels": 9})
    assert "kwargs': 'x' is not a JSON object" in rayform(f"run {JOB} --mm-processor-kwargs x")[2]
