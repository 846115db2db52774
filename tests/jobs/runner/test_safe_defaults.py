"""Default settings must give no false success, no random label and no runaway output."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.params.outputs import CompletionOutput
from tests.jobs.runner.support import Engines
from tests.jobs.support import output, plan, shard_files, write_input

YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}
SCORED = {"temperature": 0, "structured_outputs": {"choice": ["yes", "no"], "score_choices": True}}


class Labels(Engines):
    """It answers with the last label, at a probability of 0.99."""

    def sample(self, request, index):
        first, last = request.params.structured_outputs.choice
        scores = {first: 0.01, last: 0.99}
        return CompletionOutput(index, last, [7], finish_reason="stop", valid=True, parsed=last, probabilities=scores)


@pytest.fixture
def night(tmp_path):
    def write(name, texts, **columns):
        pq.write_table(pa.table({"text": pa.array(texts, pa.string()), **columns}), tmp_path / f"in/{name}.parquet")

    return write


@pytest.mark.parametrize("min_valid", [0.95, None])
def test_a_bad_night_fails_until_a_good_one_follows(run_here, night, tmp_path, min_valid):
    job = {"append": True, "min_valid": min_valid, "shard_rows": 500}
    night("a", ["good"] * 400)
    run_here(**job)
    night("b", [None] * 20)
    for _ in ("the night itself", "a run that adds nothing"):
        with pytest.raises(RuntimeError, match="in the latest append"):
            run_here(**job)
        assert not (tmp_path / "out/_SUCCESS").exists()
    night("c", [None] * 200)
    with pytest.raises(RuntimeError):
        run_here(**job)
    night("d", ["good"] * 5)
    assert run_here(**job).valid == 405
    assert (tmp_path / "out/_SUCCESS").exists()


def test_the_means_of_one_row_are_never_kept(run_here, night, tmp_path):
    job = {"params": SCORED, "calibrate": True, "append": True, "shard_rows": 200}
    night("a", ["one"])
    with pytest.raises(ValueError, match="calibrate needs at least 8 rows"):
        run_here(engines=Labels(), **job)
    assert not (tmp_path / "out/_manifest.json").exists()
    night("b", ["more"] * 100)
    assert run_here(engines=Labels(), **job).valid == 101


@pytest.mark.parametrize(
    ("params", "temperature"),
    [
        (YES_OR_NO, 0),
        (YES_OR_NO | {"top_k": 5}, 1),
        (YES_OR_NO | {"n": 2}, 1),
        (YES_OR_NO | {"temperature": 1}, 1),
        ({}, 1),
    ],
)
def test_a_constraint_is_greedy_unless_the_params_ask_for_chance(run_here, night, params, temperature):
    night("a", ["x"])
    run_here(params=params, engines=Labels() if params else None)
    assert [request.params.temperature for request in run_here.engines.requests] == [temperature]


def test_a_rows_own_params_follow_the_same_rule(run_here, night):
    night("a", ["x"] * 4, own=[json.dumps(each) for each in ({"max_tokens": 3}, {"n": 2}, {"top_p": 0.5}, None)])
    run_here(params=YES_OR_NO, params_column="own", engines=Labels())
    assert [request.params.temperature for request in run_here.engines.requests] == [0, 1, 1, 0]


def test_a_null_runs_with_fill_null_and_fails_alone_without(run_here, night, tmp_path):
    night("a", ["x", None, "z"], size=[1.5, 2.5, float("nan")])
    assert run_here(prompt="{text} {size}").valid == 1
    assert run_here(prompt="{text} {size}", fill_null={"text": "(none)", "size": "?"}, overwrite=True).valid == 3
    assert [text.rsplit(" ", 2)[0] for text in output(tmp_path)["generated_text"].to_pylist()] == [
        "x 1.5",
        "(none) 2.5",
        "z ?",
    ]
    assert output(tmp_path)["text"].null_count == 1


def test_a_name_that_differs_in_its_apostrophe_is_named(run_here, night):
    night("a", ["x"], **{"owner’s note": ["y"]})
    with pytest.raises(ValueError, match="did you mean 'owner’s note'"):
        run_here(prompt="{text} {owner's note}")


def test_a_flipped_bit_is_noticed(run_here, night, tmp_path):
    night("a", [f"row {number} needs 9" if number else "fine" for number in range(3)])
    run_here()
    [part] = shard_files(tmp_path)
    column, content = pq.read_metadata(part).row_group(0).column(0), bytearray(part.read_bytes())
    content[content.index(b"fine", 0, column.data_page_offset)] ^= 1
    part.write_bytes(content)
    with pytest.raises(ValueError, match=r"cannot be read .*checksum"):
        run_here(retry=True, max_tokens=20)


def test_a_merged_answer_says_that_a_chunk_was_closed_early(run_here, night, tmp_path):
    class Closing(Engines):
        def sample(self, request, index):
            reason = "length" if "second" in request.prompt.messages[-1]["content"] else "stop"
            return CompletionOutput(index, "[]", [7], finish_reason=reason, valid=True, parsed=[])

    night("a", ["The first part.\n\nThe second part."])
    run_here(params={"structured_outputs": {"json": {"type": "array"}}}, chunk_tokens=6, engines=Closing())
    assert output(tmp_path).select(["valid", "finish_reason"]).to_pylist() == [
        {"valid": True, "finish_reason": "length"}
    ]


@pytest.mark.parametrize("nested", [False, True])
def test_rows_for_each_chunk_hold_the_text_once_also_after_a_retry(run_here, tmp_path, nested):
    text = "".join(f"Line {number} needs {number % 9}\n" for number in range(200))
    pq.write_table(
        pa.table({"mail": [{"id": 1, "text": text}]} if nested else {"text": [text]}), tmp_path / "in/a.parquet"
    )
    job = {"prompt": "{mail.text}" if nested else "{text}", "chunk_tokens": 30, "merge_chunks": False}
    for arguments in ({}, {"retry": True, "max_tokens": 9}):
        summary = run_here(**job, **arguments)
        assert "".join(output(tmp_path).flatten()["mail.text" if nested else "text"].to_pylist()) == text
    assert summary.mended > 5 and summary.valid == summary.samples


def test_a_setting_that_spells_out_its_default_is_the_same_job(tmp_path):
    write_input(tmp_path, {"text": ["a"]})
    spelled_out = plan(tmp_path, engine=json.loads('{"dtype": "auto", "load_format": "auto"}'))
    assert spelled_out.manifest.steps == plan(tmp_path).manifest.steps
