"""Stores students' files in the output folder: their weights, and the model's answers used to train and test them."""

import hashlib

import pyarrow as pa
import pyarrow.parquet as pq

from ...params.errors import InputError
from .folder import START_OVER, OutputFolder
from .layout import Segment, ShardLayout
from .manifest import Manifest, StudentRecord

PREFIX = "_student-"


def run_key(segment: Segment) -> str:
    """Return a key for a first run or an append, from its first row and its files, which a redone append may change."""
    files = [(file.bytes, file.rows, file.tail_sha256) for file in segment.files]
    return _digest(repr([segment.starts[0], files]).encode())


def store(folder: OutputFolder, content: bytes | pa.Table) -> str:
    """Write bytes or a table into the folder, in a file named by its digest, and return the digest."""
    if not isinstance(content, bytes):
        pq.write_table(content, stream := pa.BufferOutputStream(), compression="zstd")
        content = stream.getvalue().to_pybytes()
    folder.commit(PREFIX + (digest := _digest(content)), content)
    return digest


def load(folder: OutputFolder, digest: str) -> bytes:
    """Read the file that `store` wrote under `digest`. Raise InputError if it is missing or corrupt."""
    if PREFIX + digest not in folder.names() or _digest(content := folder.content(PREFIX + digest)) != digest:
        raise InputError(
            f"the student's file {PREFIX}{digest} in {folder.name} is missing or damaged; put it back, or {START_OVER}"
        )
    return content


def forget_stale(folder: OutputFolder, manifest: Manifest, layout: ShardLayout) -> None:
    """Drop student records of runs that the output no longer has, and delete student files that nothing refers to."""
    records: list[StudentRecord] = [step.student for step in manifest.steps.values() if step.student]
    keys = set(map(run_key, layout.segments)) if records else set()
    for record in records:
        record.runs = {key: run for key, run in record.runs.items() if key in keys}
    used = {digest for each in records for digest in (each.weights, *(run.answers for run in each.runs.values()))}
    for name in folder.names():
        if name.startswith(PREFIX) and name.removeprefix(PREFIX) not in used:
            folder.delete(name)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
