import json

import pytest
import yaml

from rayform.jobs.cli.flags import job_arguments, job_flags
from rayform.jobs.cli.job_file import read_job
from rayform.jobs.runner.job_secrets import JobSecrets
from rayform.jobs.runner.settings import Settings
from tests.jobs.support import numbered, plan, write_input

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
    params = job.steps.first.sampling_params
    assert params.structured_outputs.choice == ["yes", "No", "1.0", "007", "null", "2031-01-02", "true"]
    assert (params.min_p, params.stop, params.max_tokens) == (0.001, ["42"], 1024)
    assert (job.steps.first.engine.replicas, job.steps.first.engine.revision, job.steps.first.system) == (
        (1, 4),
        "0123456",
        "1.10",
    )
    assert (job.overwrite, job.steps.first.chat_template_kwargs) == (True, {"enable_thinking": False})


def test_a_keys_type_depends_on_its_place(tmp_path):
    text = "chat_template_kwargs: {system: false, json: no, examples: [1]}\nengine: {tokenizer_revision: 1234567}\n"
    job = read(tmp_path, text + "sampling_params: {stop: [1, null], logit_bias: {5: -1}}\nsystem: null")
    assert job["chat_template_kwargs"] == {"system": False, "json": False, "examples": [1]}
    assert (job["engine"], job["system"]) == ({"tokenizer_revision": "1234567"}, None)
    assert job["sampling_params"] == {"stop": ["1", "null"], "logit_bias": {"5": -1}}


def test_a_step_has_the_types_of_a_job(tmp_path):
    step = "{model: 7, lora: 1.0, where: true, replaces: no, engine: {revision: 12, enforce_eager: yes}, "
    step += "fill_null: {a: 0}}"
    assert read(tmp_path, f"steps: {{json: {step}}}")["steps"]["json"] == {
        "model": "7",
        "lora": "1.0",
        "where": "true",
        "replaces": "no",
        "engine": {"revision": "12", "enforce_eager": True},
        "fill_null": {"a": "0"},
    }


def test_examples_are_text_apart_from_the_members_of_an_answer(tmp_path):
    job = read(
        tmp_path, "examples:\n- {text: Why? 1, n: 1.0, who: {id: 7}, answer: no}\n- answer: {a: [no, true, 1, 007]}"
    )
    assert job["examples"] == [
        {"text": "Why? 1", "n": "1.0", "who": {"id": "7"}, "answer": "no"},
        {"answer": {"a": ["no", True, 1, "007"]}},
    ]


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
    assert job.steps.first.sampling_params.structured_outputs.json == {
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
        assert job.steps.first.sampling_params.structured_outputs.grammar == 'root ::= "é"\n'


def test_flags_override_the_file(tmp_path):
    text = BASE + "system: s\nsampling_params: {top_k: 3, n: 2, structured_outputs: {regex: a}}\n"
    job = settings(tmp_path, text, n=1, choice=("x",), messages_column="m", replicas="0:2")
    params = job.steps.first.sampling_params
    assert (params.top_k, params.n, params.structured_outputs.choice) == (3, 1, ["x"])
    assert (job.steps.first.prompt, job.steps.first.messages_column, job.steps.first.engine.replicas) == (
        None,
        "m",
        (0, 2),
    )
    assert Settings.from_arguments(job.as_arguments()).as_arguments() == job.as_arguments()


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
        ("examples:\n- {text: Thanks, but you charged me twice., answer: a}", "line 6: the key 'but you charged me"),
        ("system:\xa0x\nlimit: 1", "no-break space"),
        ("model: other", "line 5: model is set twice"),
        ("limit: 010", "limit must be an integer"),
    ],
)
def test_a_mistake_is_explained(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        settings(tmp_path, BASE + line)


def read(tmp_path, content, name="job.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_job(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}",
        "a: &a {x: 1}\nb: &b {<<: *a, y: 2}\nc: {x: 3, <<: [*b, {z: 4}], '<<': 5}",
        "a: !!str 5\nb: !!int '5'\nc: !!float 5\nd: !!bool 'no'\ne: !!null ''\nf: !!seq [!!map {g: !!str null}]",
        "a: &a !!str 5\nb: *a\nchoice: [!!str no, !!int 5]",
    ],
)
def test_merges_and_standard_tags_mean_what_they_do_to_pyyaml(tmp_path, text):
    assert json.dumps(read(tmp_path, text), sort_keys=True) == json.dumps(yaml.safe_load(text), sort_keys=True)


def test_an_emoji_may_be_escaped_as_in_json(tmp_path):
    assert read(tmp_path, r'prompt: "\ud83d\ude42"') == {"prompt": "🙂"}


def doubling(first, line):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('*', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nprompt: !include prompt.txt", "line 2: the tag !include is not supported"),
        ("a: 1\nengine: !env {a: b}", "line 2: the tag !env"),
        ("choice:\n- a\n- !b", "line 3: the tag !b .* in quotes"),
        ("prompt: ! hello", "line 1: the tag ! is"),
        ("!key a: 1", "line 1: the tag !key"),
        ("a: !!python/name:os.getcwd", "line 1: the tag !!python/name"),
        ("a: !!binary aGk=", "line 1: the tag !!binary"),
        ("a: !!str [1]", "line 1: the tag !!str"),
        ("a: !!int five", "line 1: 'five' is no !!int"),
        ("a: !!bool maybe", "line 1: 'maybe' is no !!bool"),
        ("a: 1\n<<: base.yaml", "line 2: << takes keys and values"),
        ("a: 1\nb: &b [*b]", r"line 2: \*b is inside the value"),
        (doubling("x", "[*, *]"), "line 19: .* limit of 1,000,000 values"),
        (doubling("{x: 1}", "{<<: [*, *]}"), "line 1[78]: .* limit of 1,000,000 values"),
        (doubling("x" * 10_000, "[*, *]"), "line 13: .* limit of 64 MiB of text"),
        ("a: 1\nb: " + "[" * 1000, "the values are nested too deeply"),
        ("a: 1\nb: " + "1" * 5000, "line 2: the number has too many digits"),
        ('a: 1\nb: "\\UFFFFFFFF"', "escape is past the end of Unicode"),
        ('a: 1\nb: "\\ud83d"', "line 2: half of a surrogate pair"),
        ('a: 1\nb: "open\nc: 2\n', "quoted scalar, line 2"),
        ("engine:\n\tseed: 1", "line 2: .* spaces, not tabs"),
        ("```yaml\na: 1\n```", "line 1: .* Markdown fence"),
        ("a: 1\nb: \x1b", r"line 2: .* U\+001B"),
        ("a: 1\nb: é".encode("cp1252"), "not UTF-8 text at line 2"),
        (b"#" * (2**24 + 1), "larger than the limit of 16 MiB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_cannot_be_honoured_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_repeated_key_in_json_is_found_in_its_line(tmp_path):
    with pytest.raises(ValueError, match="'a' appears twice in one object: line 3"):
        read(tmp_path, '{"a": {"b": "\\"}", "a": 1},\n"b": [{"b": 1}],\n"\\u0061": 2}', "job.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "it is empty"),
        ('{\n  // the model\n  "a": 1}', "line 2: JSON allows no comment"),
        ("```json\n{}\n```", "line 1: remove the Markdown fence"),
        ('{"a": [1],\n}', "line 2: remove the comma before the }"),
        ('{\n"a" 1}', "line 2: .* at column 5"),
    ],
)
def test_what_is_nearly_json_is_explained(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, "job.json")


def test_an_engines_token_stays_out_of_what_a_job_records_or_submits(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_earlier")
    write_input(tmp_path, numbered(2))
    (tmp_path / "own.jinja").write_text("{{ messages }}")
    (file := tmp_path / "job.yaml").write_text("engine: {hf_token: hf_private, chat_template: own.jinja}")
    job = plan(tmp_path, **read_job(file))
    assert JobSecrets.of(job.settings).variables == {"HF_TOKEN": "hf_private"}
    assert "hf_private" not in f"{job.manifest.as_json()} {job.settings.as_arguments()} {job.settings}"
    assert job.manifest.first.engine == {"chat_template": "{{ messages }}"}
