"""One job owns a folder at a time, on a disk and in an S3 server that the tests start."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import fs

from rayform.jobs.store import directory as store
from rayform.jobs.store import lock as ownership
from rayform.jobs.store.folder import OutputFolder
from tests.jobs.runner.test_remote import s3  # noqa: F401
from tests.jobs.store.test_folder import write_all
from tests.jobs.support import numbered, output, plan, write_input

OWNER = """
import sys
from rayform.jobs.store.folder import OutputFolder
folder = OutputFolder(sys.argv[1])
with folder.owned():
    print(flush=True)
    sys.stdin.readline()
    folder.commit("part-000000.parquet", b"the first owner's")
"""


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    return str(tmp_path / "out") if request.param == "disk" else request.getfixturevalue("s3")[1]("bucket/out")


@pytest.fixture
def from_afar(monkeypatch):
    """As on another machine, which has other lock files."""

    @contextmanager
    def elsewhere():
        with tempfile.TemporaryDirectory() as folder, monkeypatch.context() as patch:
            patch.setattr(tempfile, "tempdir", folder)
            yield

    monkeypatch.setattr(ownership, "HEARTBEAT_SECONDS", 0.1)
    return elsewhere


@contextmanager
def owner_process(location):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER, location], text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


def names(location):
    return list(store.Store(location).listing())


def test_a_second_job_is_refused_here_and_from_afar_and_leaves_no_trace(location, from_afar):
    with OutputFolder(location).owned():
        before = names(location)
        refusal = f"in use by another job \\(process {os.getpid()} on"
        with pytest.raises(ValueError, match=refusal), OutputFolder(location).owned():
            pass
        with from_afar(), pytest.raises(ValueError, match=refusal), OutputFolder(location).owned():
            pass
        assert names(location) == before
    assert names(location) == []


def test_of_jobs_that_claim_at_the_same_moment_exactly_one_wins(location, from_afar, monkeypatch):
    all_have_claimed, all_have_tried, write = threading.Barrier(3), threading.Barrier(3), store.Store.write
    waited = set()

    def write_in_step(self, name, content):
        write(self, name, content)
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            if name.endswith(".claim"):
                all_have_claimed.wait(60)

    def attempt(_):
        try:
            with OutputFolder(location).owned():
                all_have_tried.wait(60)
                return "owner"
        except ValueError:
            all_have_tried.wait(60)
            return "refused"

    store.Store(location).create()
    monkeypatch.setattr(store.Store, "write", write_in_step)
    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(attempt, range(3))) == ["owner", "refused", "refused"]


def test_a_paused_owner_keeps_its_folder_and_a_killed_one_frees_it_at_once(location, monkeypatch):
    monkeypatch.setattr(ownership.time, "sleep", lambda _: pytest.fail("it waited"))
    with owner_process(location) as owner:
        owner.send_signal(signal.SIGSTOP)
        with pytest.raises(ValueError, match=f"process {owner.pid} on"), OutputFolder(location).owned():
            pass
    [lock] = {ownership.Claim(name.split(".")[1].removeprefix("rayform-")).lock for name in names(location)}
    assert len(names(location)) == 2 and lock.exists()
    with OutputFolder(location).owned():
        pass
    assert names(location) == [] and not lock.exists()


def test_a_silent_owner_afar_loses_its_folder_and_writes_nothing_when_it_wakes(location, from_afar, monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.5)
    folder = OutputFolder(location)
    with owner_process(location) as owner:
        owner.send_signal(signal.SIGSTOP)
        with from_afar(), folder.owned():
            folder.commit("part-000000.parquet", b"the second owner's")
            owner.send_signal(signal.SIGCONT)
            assert "no longer owns the output" in owner.communicate("\n")[1]
            folder.mark_finished()
    assert names(location) == ["_SUCCESS", "part-000000.parquet"]
    assert folder.content("part-000000.parquet") == b"the second owner's"


def test_an_owner_that_is_paused_between_its_check_and_its_rename_writes_nothing(tmp_path, from_afar, monkeypatch):
    location, rename = str(tmp_path / "out"), store.Store._rename

    def taken_over_first(self, old, new):
        with from_afar(), OutputFolder(location).owned():
            rename(self, old, new)

    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0)
    monkeypatch.setattr(store.Store, "_rename", taken_over_first)
    folder = OutputFolder(location)
    with folder.owned(), pytest.raises(OSError, match="cannot write part-000000"):
        folder.commit("part-000000.parquet", b"late")
    assert names(location) == []


def test_a_copy_of_a_folder_in_use_is_free_whatever_its_times(tmp_path, from_afar, monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.3)
    with OutputFolder(str(tmp_path / "out")).owned():
        for path in shutil.copytree(tmp_path / "out", tmp_path / "copy").iterdir():
            os.utime(path, (4e9, 4e9))
        with OutputFolder(str(tmp_path / "copy")).owned():
            pass
    assert not list((tmp_path / "copy").iterdir())


def test_readers_see_nothing_of_an_owner(tmp_path):
    write_input(tmp_path, numbered(3))
    job, files = plan(tmp_path, shard_rows=2), f"{tmp_path}/out/*.parquet"
    write_all(job)
    with job.folder.owned():
        assert len(output(tmp_path)) == len(pd.read_parquet(tmp_path / "out")) == len(pl.read_parquet(files)) == 3
        assert duckdb.execute("select count(*) from read_parquet(?)", [files]).fetchall() == [(3,)]


class FlatBlobs:
    """Like Azure without a hierarchical namespace: it cannot rename, and an open stream shows as an empty blob."""

    def __init__(self):
        self.opened = []

    def __getattr__(self, name):
        return getattr(fs.LocalFileSystem(), name)

    def open_output_stream(self, path):
        self.opened.append(path.rsplit("/", 1)[1])
        return fs.LocalFileSystem().open_output_stream(path)

    def move(self, source, target):
        raise pa.ArrowNotImplementedError("FileSystem::Move() is not implemented")


def test_a_store_that_cannot_rename_still_gets_whole_parts(tmp_path, monkeypatch):
    blobs = FlatBlobs()
    monkeypatch.setattr(store, "locate", lambda location: (blobs, location))
    write_input(tmp_path, numbered(3))
    write_all(plan(tmp_path, shard_rows=2), finish=True)
    assert output(tmp_path)["id"].to_pylist() == [0, 1, 2]
    assert names(str(tmp_path / "out")) == [
        "_SUCCESS",
        "_manifest.json",
        "_summary.json",
        "part-000000.parquet",
        "part-000001.parquet",
    ]
    assert all(name.startswith(".") for name in blobs.opened)
