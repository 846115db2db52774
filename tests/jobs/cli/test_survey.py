"""What `rayform check` estimates from a sample, against transformers' own count of every row."""

import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.identity import identify
from rayform.jobs.cli import survey
from rayform.jobs.cli.check import report
from rayform.jobs.runner import runner
from rayform.params.config import EngineConfig
from tests.jobs.runner.support import Engines, in_this_process
from tests.jobs.support import MODEL, plan, write_input
from tests.support.quiet import ROOT

SYSTEM = "Count the words."


@pytest.fixture(scope="module")
def tokens_of():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def count(texts):
        chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in texts]
        return sum(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))

    return count


def growing(count):
    """The first rows say nothing of the last."""
    draw = random.Random(0)
    return [f"{draw.choice('abc')} " + "word " * draw.randrange(1 + 100 * row // count) for row in range(count)]


def figure(pattern, lines):
    return int(re.search(pattern.replace("N", "([0-9,]+)"), "\n".join(lines))[1].replace(",", ""))


def test_a_small_job_is_counted_whole(tmp_path, tokens_of):
    texts = ["one", "two words", "and three more", None, "past the limit"]
    write_input(tmp_path, {"text": texts})
    lines = list(report(plan(tmp_path, system=SYSTEM, limit=4, sampling_params={"n": 2, "max_tokens": 10})))
    total, shared = figure("The whole job: N prompt tokens\n", lines), figure("The first N of each", lines)
    assert total == tokens_of(texts[:3])
    assert shared == tokens_of([""]) - 6  # The end of the user's turn and the start of the answer follow the cell.
    assert figure("which leaves N", lines) == total - 2 * shared
    assert figure("max_tokens allows N more", lines) == 3 * 2 * 10


def test_duplicates_reused_rows_and_the_longest_label_are_counted(tmp_path):
    class OnTheHub(Engines):
        def model_identity(self, expected):
            return identify(EngineConfig(model=MODEL))

    task = {"sampling_params": {"structured_outputs": {"choice": ["no", "one two three"]}}}
    write_input(tmp_path, {"text": ["a", "b"]})
    runner.run(plan(tmp_path, **task), use_tqdm=False, client=OnTheHub(), pool=in_this_process)
    write_input(tmp_path, {"text": ["b", "c", "b", "c", "b"]})
    lines = list(report(plan(tmp_path, output=tmp_path / "new", reuse=tmp_path / "out", **task)))
    assert (figure("Duplicates: N of all 5", lines), figure("Reused: N of all 5", lines)) == (3, 3)
    assert figure("The longest label allows N more", lines) == 5 * 5  # Three words, a quote and the end.
    assert not any("Duplicates" in line for line in report(plan(tmp_path, output=tmp_path / "sampled")))


def test_the_sample_is_of_the_whole_input(tmp_path, tokens_of):
    texts = growing(4000)
    write_input(tmp_path, {"text": texts})
    lines = list(report(plan(tmp_path, system=SYSTEM)))
    assert figure("in a sample of N rows", lines) == 1000
    margin = figure(r"\(within N%\)", lines)
    assert margin <= 4
    assert figure("The whole job: about N prompt", lines) == pytest.approx(tokens_of(texts), rel=margin / 100)


def test_of_a_large_input_only_the_starts_of_some_files_are_read(tmp_path, tokens_of, monkeypatch):
    texts = growing(3000)
    for file in range(30):
        pq.write_table(pa.table({"text": texts[100 * file : 100 * file + 100]}), tmp_path / f"{file:02}.parquet")
    job = plan(tmp_path, input=tmp_path / "*.parquet", system=SYSTEM)
    monkeypatch.setattr(survey, "READ_BYTES", 16 * min(file.bytes for file in job.source.files) // 2)
    sample = survey.Survey(job, "model", Checkpoint(job.tasks.first.engine))
    assert not sample.is_uniform
    assert len({position // 100 for position in sample.tokens}) == 16
    assert max(position % 100 for position in sample.tokens) <= 50
    assert sample.scale * sum(sample.tokens.values()) == pytest.approx(tokens_of(texts), rel=0.1)


def test_a_long_text_counts_by_its_chunks(tmp_path, tokens_of):
    paragraphs = ["word " * 29 + "end."] * 5
    write_input(tmp_path, {"text": ["\n\n".join(paragraphs)] * 2})
    arguments = {"chunk_tokens": 40, "merge_chunks": False, "engine": {"max_model_len": 100}}
    lines = list(report(plan(tmp_path, system=SYSTEM, **arguments)))
    assert figure("in the N chunks of all 2 rows", lines) == 10
    assert figure("The whole job: N prompt", lines) == pytest.approx(tokens_of(paragraphs * 2), abs=10)
    assert not any("would fail" in line for line in lines)


def test_a_job_with_quotes_is_held_against_a_rows_own_source(rayform):
    status, _, err = rayform(f"check {ROOT}/examples/orders/job.yaml --output out --max-tokens 5")
    assert status == 0
    assert "max_tokens is 5, but the shortest valid answer has" in err
