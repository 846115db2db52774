"""Shards that pass through a job a piece at a time."""

import random
import tracemalloc
from contextlib import closing

import pyarrow as pa
import pytest

from rayform.jobs.runner import spool
from rayform.jobs.runner.job_output import JobOutput
from rayform.jobs.runner.shards import Assignment, ShardRunner
from rayform.jobs.runner.spool import Spool
from rayform.jobs.sources import parquet, source
from tests.jobs.store.test_folder import answered, awkward_table, views, write_all
from tests.jobs.support import output, plan, write_input


@pytest.mark.parametrize("table", [awkward_table(), views()], ids=["awkward", "views"])
def test_a_spool_gives_its_tables_back_again_and_again(table, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 100)
    tables = [table.slice(1), table.slice(0, 1)]
    with closing(Spool(tables)) as kept:
        assert [each.schema for each in kept] == [table.schema] * 2
        assert [str(each.to_pylist()) for each in kept] == [str(each.to_pylist()) for each in tables]


class Sizes:
    """A client that answers with the size of each image, and notes how much Arrow holds."""

    most_held = 0

    def run(self, requests, expected):
        for position, request in enumerate(requests):
            self.most_held = max(self.most_held, pa.total_allocated_bytes())
            answer = answered(str(len(request.prompt.images[0])))
            answer.request_id = str(position)
            yield answer


@pytest.mark.parametrize("repeats", [False, True], ids=["distinct", "one image, which the footer counts once"])
def test_a_shard_of_images_is_never_held(tmp_path, monkeypatch, repeats):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 2**19)
    monkeypatch.setattr(source, "PIECE_BYTES", 2**20)
    noise = random.Random(0).randbytes(100_000)
    scans = [noise + bytes(0 if repeats else row) for row in range(600)]
    (tmp_path / "in").mkdir()
    for name, part in (("a", scans[:250]), ("b", scans[250:])):
        write_input(tmp_path, {"scan": part}, write_batch_size=1)
        (tmp_path / "in.parquet").rename(tmp_path / f"in/{name}.parquet")
    job, client = plan(tmp_path, input=tmp_path / "in", prompt="What?", image_columns=["scan"]), Sizes()
    before = pa.total_allocated_bytes()
    with job.folder.owned():
        out = JobOutput(job)
        out.begin()
        tracemalloc.start()
        report = ShardRunner(client, Assignment(job, out.writer, 0, [0], frozenset(), 0, 600))(0)
        _, in_python = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert report.summary.valid == 600
    assert in_python + client.most_held - before < 600 * len(noise) / 3
    table = output(tmp_path)
    assert table["scan"].to_pylist() == scans
    assert table["generated_text"].to_pylist() == [str(len(scan)) for scan in scans]
    assert table["row_index"].to_pylist() == list(range(600))
    whole = out.writer.stamp(0, job.source.read([range(600)]), 0)
    assert job.folder.footer("part-000000.parquet").stamp.digests == whole.digests
    assert write_all(job) == []
