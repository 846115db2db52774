"""Random sequences of append, retry and kill, against a model of the folder."""

import json
import random
from collections import Counter
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.store.directory import Store
from tests.jobs.runner.test_audit import as_format_1
from tests.jobs.support import shard_files


class Killed(BaseException):
    pass


class Storage:
    """It shows the folder to a reader after each change. From a kill on, nothing changes, so nothing is tidied."""

    def __init__(self, monkeypatch, reader):
        self.changes_left = None
        for name in ("write", "_rename", "delete"):
            monkeypatch.setattr(Store, name, self._mortal(getattr(Store, name), reader if name != "write" else None))

    def _mortal(self, change, reader):
        def mortal(store, *arguments):
            if self.changes_left == 0:
                raise Killed
            self.changes_left = self.changes_left and self.changes_left - 1
            change(store, *arguments)
            if reader and not arguments[-1].startswith("."):
                reader()

        return mortal


class Model:
    """What must be true of the folder at any moment, and once a run has ended."""

    def __init__(self, folder, samples):
        self.folder, self.samples = folder, samples
        self.needs = {}  # The tokens that each row of each file needs, by the row's name.
        self.lines = {}  # As last read, by the row's name and the sample.

    def read(self):
        tables = [pq.ParquetFile(part).read(use_threads=False) for part in shard_files(self.folder)]
        assert all(table.schema == tables[0].schema for table in tables)
        lines = [line for table in tables for line in table.to_pylist()]
        now = {(line["name"], line["sample_index"]): line for line in lines}
        assert len(now) == len(lines), "a row is there twice"
        for key, before in self.lines.items():
            assert now[key] == before if before["valid"] else now[key]["row_index"] == before["row_index"]
        self.lines = now
        if (self.folder / "out/_SUCCESS").exists():
            files = json.loads((self.folder / "out/_manifest.json").read_text())["input"]
            names = [f"{file['name'][:4]}-{row}" for file in files for row in range(file["rows"])]
            expected = [(name, index, sample) for index, name in enumerate(names) for sample in range(self.samples)]
            assert [(line["name"], line["row_index"], line["sample_index"]) for line in lines] == expected

    def add_file(self, rng):
        stem = f"{rng.randrange(10**4):04}"
        needs = {f"{stem}-{row}": rng.choices([1, 1, 6, 9, 99], k=self.samples) for row in range(rng.randrange(1, 8))}
        texts = [f"{name} needs {' '.join(map(str, counts))}" for name, counts in needs.items()]
        pq.write_table(pa.table({"name": list(needs), "text": texts}), self.folder / f"in/{stem}.parquet")
        self.needs |= needs

    def remove_file(self, rng):
        """One whose rows are all written."""
        file = rng.choice(sorted((self.folder / "in").iterdir()) or [None])
        if file and all((name, 0) in self.lines for name in self.needs if name.startswith(file.stem)):
            file.unlink()

    def ended(self, summary, retried_up_to):
        self.read()
        assert (self.folder / "out/_SUCCESS").exists()
        assert Counter(name for name, _ in self.lines) == dict.fromkeys(self.needs, self.samples)
        assert (summary.rows, summary.valid) == (len(self.needs), sum(line["valid"] for line in self.lines.values()))
        assert json.loads((self.folder / "out/_summary.json").read_text())["valid"] == summary.valid
        for (name, sample), line in self.lines.items():
            assert line["generated_text"].split()[0] == name
            assert line["valid"] or max(self.needs[name]) > retried_up_to
            assert not line["valid"] or min(self.needs[name]) < 99, (name, sample)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(6))
def test_every_row_is_there_once_and_valid_ones_never_change(seed, tmp_path, monkeypatch, run_here):
    rng = random.Random(seed)
    model = Model(tmp_path, samples=1 + seed % 2)
    job = {"params": {"n": model.samples}, "min_valid": 0}
    model.add_file(rng)
    model.ended(run_here(**job), 4)
    if seed % 3 == 0:
        as_format_1(tmp_path)
    storage, kills = Storage(monkeypatch, model.read), 0
    for _ in range(14):
        for _ in range(rng.choice([0, 1, 1, 2])):
            model.add_file(rng)
        if rng.random() < 0.3:
            model.remove_file(rng)
        retry = rng.random() < 0.5
        max_tokens = rng.choice([4, 7, 10]) if retry else 4
        storage.changes_left = rng.choice([None, rng.randrange(22), rng.randrange(6, 16)])
        valid_before = {key for key, line in model.lines.items() if line["valid"]}
        with suppress(Killed):
            summary = run_here(max_tokens, append=True, retry=retry, **job)
            model.ended(summary, max_tokens if retry else 4)
        asked = Counter()
        for request in run_here.engines.requests:
            asked[request.prompt.messages[0]["content"].split()[0]] += request.params.n
        for name, count in asked.items():
            assert count == sum((name, sample) not in valid_before for sample in range(model.samples))
        kills += storage.changes_left == 0
    storage.changes_left = None
    model.ended(run_here(10, append=True, retry=True, **job), 10)
    assert kills
    assert not list((tmp_path / "out").glob(".rayform-*"))
