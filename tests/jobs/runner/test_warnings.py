"""The warnings at the end of a run, and in the log of `map_table`."""

from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

import rayform
from rayform.params.outputs import CompletionOutput
from tests.jobs.runner.support import Engines
from tests.jobs.runner.test_outcomes import stored_summary, write
from tests.jobs.steps.support import answer_table
from tests.jobs.support import shard_files
from tests.support.stub import prompt_text

CHOICE = {"structured_outputs": {"choice": ["ham", "spam"]}}
SKEWED = (["ham"] * 9 + ["spam"]) * 5
NAME = {"structured_outputs": {"json": {"type": "object", "properties": {"name": {"type": "string"}}}}}
STEPS = {
    "good": {"prompt": "{text}", "sampling_params": CHOICE},
    "stuck": {"prompt": "{text} ham", "sampling_params": CHOICE},
    "copier": {
        "prompt": "Who wrote {text}?",
        "sampling_params": NAME,
        "examples": [{"text": "From Grace.", "answer": {"name": "Grace"}}],
    },
}


class Parrot(Engines):
    """It answers with the prompt's last word, or under a schema with the name in the few-shot example."""

    def sample(self, request, index):
        text = '{"name": "Grace"}' if request.params.structured_outputs.is_json else prompt_text(request).split()[-1]
        return CompletionOutput(index, text, [7], finish_reason="stop", valid=True, parsed=text)


def test_a_trial_warns_as_its_report_does_and_so_does_a_resume(tmp_path, run_here):
    write(tmp_path, SKEWED)
    arguments = {"params": CHOICE, "prompt": "{text} ham", "sample_rows": 40}
    summary = run_here(engines=Parrot(), **arguments)
    [warning] = summary.warnings
    assert "the same answer: 'ham' in 40 of 40" in warning
    assert str(summary).endswith(f"\nwarning: {warning}")
    assert stored_summary(tmp_path).warnings == rayform.report(tmp_path / "out")["warnings"] == [warning]
    shard_files(tmp_path)[1].unlink()
    assert run_here(engines=Parrot(), **arguments).warnings == [warning]


def test_good_appends_do_not_hide_a_bad_one_and_no_row_is_read_again(tmp_path, run_here):
    write(tmp_path, SKEWED)
    assert run_here(engines=Parrot(), params=CHOICE, append=True).warnings == []
    write(tmp_path, ["spam"] * 30, "b")
    with mock.patch.object(pq.ParquetFile, "read_row_group", side_effect=AssertionError):
        [warning] = run_here(engines=Parrot(), params=CHOICE, append=True).warnings
    assert warning.startswith("In the latest append: Nearly every row got the same answer: 'spam' in 30 of 30")


def test_a_retry_counts_each_answer_once(tmp_path, run_here):
    class Flaky(Parrot):
        def sample(self, request, index):
            if len(self.requests) % 2:
                return super().sample(request, index)
            return CompletionOutput(index, "", [7], finish_reason="length", error="cut off")

    write(tmp_path, ["ham"] * 40)
    assert run_here(engines=Flaky(), params=CHOICE).warnings == []
    assert "'ham' in 40 of 40" in run_here(engines=Parrot(), params=CHOICE, retry=True).warnings[0]


def test_each_step_has_its_own_warnings_in_a_job_and_in_a_table(tmp_path, run_here, caplog):
    write(tmp_path, SKEWED)
    found = run_here(engines=Parrot(), steps=STEPS, output_prefix="x_").warnings
    assert [warning.split(": ")[:2] for warning in found] == [
        ["stuck", "Nearly every row got the same answer"],
        ["copier", "Nearly every row got the same answer"],
        ["copier", "The model is copying the few-shot examples"],
    ]
    assert rayform.report(tmp_path / "out")["warnings"] == found
    caplog.clear()
    answer_table(Parrot(), pa.table({"text": SKEWED}), steps=STEPS)
    assert caplog.messages == found
