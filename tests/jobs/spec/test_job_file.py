import pytest

from rayform.jobs.cli.flags import job_arguments, job_flags
from rayform.jobs.spec.job_file import read_job
from rayform.jobs.spec.settings import Settings

BASE = "model: m\ninput: in.parquet\noutput: out\nprompt: Café {text}\n"


def settings(tmp_path, text, **given):
    (tmp_path / "job.yaml").write_text(text)
    flags = job_flags()
    values = {flag.field: None for flag in flags} | given
    return Settings.from_arguments(job_arguments(tmp_path / "job.yaml", flags, values))


def test_text_stays_as_it_was_typed(tmp_path):
    job = settings(
        tmp_path,
        BASE + "system: 1.10\noverwrite: yes\nengine: {replicas: 1:4, revision: 0123456}\n"
        "chat_template_kwargs: {enable_thinking: no}\n"
        "sampling_params:\n  min_p: 1e-3\n  stop: 42\n"
        "  structured_outputs:\n    choice: [yes, No, 1.0, 007, null, 2031-01-02, true]\n",
    )
    params = job.task.sampling_params
    assert params.structured_outputs.choice == ["yes", "No", "1.0", "007", "null", "2031-01-02", "true"]
    assert (params.min_p, params.stop, params.max_tokens) == (0.001, ["42"], 1024)
    assert (job.engine.replicas, job.engine.revision, job.task.system) == ((1, 4), "0123456", "1.10")
    assert (job.overwrite, job.task.chat_template_kwargs) == (True, {"enable_thinking": False})


def test_a_schema_in_yaml_means_what_it_would_in_json(tmp_path):
    schema = """
      type: [object, null]
      required: [on, 1]
      additionalProperties: false
      properties:
        on: {enum: [yes, no, true, 1, null]}
        title: true
        prompt: {type: null}
    """
    job = settings(tmp_path, BASE + f"sampling_params:\n  structured_outputs:\n    json:{schema}")
    assert job.task.sampling_params.structured_outputs.json == {
        "type": ["object", "null"],
        "required": ["on", "1"],
        "additionalProperties": False,
        "properties": {"on": {"enum": ["yes", "no", True, 1, None]}, "title": True, "prompt": {"type": "null"}},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_and_paths_beside_the_file(tmp_path, encoding):
    text = BASE + "system: |\n  a\n\n  b\nsampling_params: {structured_outputs: {json: s.json}}\n"
    (tmp_path / "job.yaml").write_text(text, encoding, newline="\r\n")
    (tmp_path / "s.json").write_text('{\n"const": "é"}\n\n', encoding, newline="\r\n")
    (tmp_path / "m").mkdir()
    assert read_job(tmp_path / "job.yaml") == {
        "model": str(tmp_path / "m"),
        "input": str(tmp_path / "in.parquet"),
        "output": str(tmp_path / "out"),
        "prompt": "Café {text}",
        "system": "a\n\nb\n",
        "sampling_params": {"structured_outputs": {"json": {"const": "é"}}},
    }


def test_a_grammar_is_text_or_a_file(tmp_path):
    (tmp_path / "g.gbnf").write_text('root ::= "é"\n', "utf-8-sig", newline="\r\n")
    for value in ("g.gbnf", '|\n      root ::= "é"\n'):
        job = settings(tmp_path, BASE + f"sampling_params:\n  structured_outputs:\n    grammar: {value}")
        assert job.task.sampling_params.structured_outputs.grammar == 'root ::= "é"\n'


def test_flags_override_the_file(tmp_path):
    text = BASE + "system: s\nsampling_params: {top_k: 3, n: 2, structured_outputs: {regex: a}}\n"
    job = settings(tmp_path, text, n=1, choice=("x",), messages_column="m", replicas="0:2")
    params = job.task.sampling_params
    assert (params.top_k, params.n, params.structured_outputs.choice) == (3, 1, ["x"])
    assert (job.task.prompt, job.task.messages_column, job.engine.replicas) == (None, "m", (0, 2))
    assert Settings.from_arguments(job.as_arguments()) == job


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sytem: x", "did you mean 'system'"),
        ("temperature: 0", "temperature belongs under sampling_params"),
        ("engine: {replica: 2}", "did you mean replicas"),
        ("engine: 2", "engine must hold keys and values"),
        ("sampling_params: {temprature: 0}", "did you mean 'temperature'"),
        ("sampling_params: {structured_outputs: {choices: [a]}}", "did you mean 'choice'"),
        ("sampling_params: {structured_outputs: {json: lost.json}}", r"cannot read the schema .*lost\.json"),
        ("system: Text: {text}", "line 5: .* in quotes"),
        ("system: {text}", "line 5: .* in quotes"),
        ("system:\xa0x\nlimit: 1", "no-break space"),
        ("model: other", "line 5: model is set twice"),
        ("limit: 010", "limit must be an integer"),
    ],
)
def test_a_mistake_is_explained(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        settings(tmp_path, BASE + line)
