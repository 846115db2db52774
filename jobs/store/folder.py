"""A job's output folder: its manifest, parts, summary and `_SUCCESS`. Only the job that owns it can change it."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ...params.errors import InputError
from .directory import Content, Store
from .lock import Claim, ownership
from .manifest import Manifest
from .migrations import read_manifest
from .parts import DamagedPart, Footer, interim_of, part_name, saved_shard, shard_of
from .summary import Summary

MANIFEST = "_manifest.json"
SUCCESS = "_SUCCESS"
SUMMARY = "_summary.json"
REPORT = "_report.html"
DATASET_CARD = ".huggingface.yaml"
START_OVER = "start over with overwrite (--overwrite)"

_SHOWN_DIFFERENCES = 5
_PARTS_AS_DATASET = b"configs:\n- config_name: default\n  data_files: part-*.parquet\n"


class OutputFolder:
    """A job's output folder. Changing it requires ownership, which pickled copies in other processes share."""

    def __init__(self, location: str) -> None:
        self._store = Store(location)
        self.name = self._store.name
        self._claim: Claim | None = None

    def finished_shards(self) -> set[int]:
        """Return the shards whose file exists, even if it is corrupt."""
        return {shard for shard in map(shard_of, self._store.listing()) if shard is not None}

    def names(self) -> list[str]:
        return list(self._store.listing())

    def interim_files(self) -> list[str]:
        return list(filter(interim_of, self._store.listing()))

    def saved_files(self) -> dict[int, list[str]]:
        """Return the names of the files in which unfinished shards have saved finished requests, by shard."""
        files: dict[int, list[str]] = {}
        for name in self._store.listing():
            if (shard := saved_shard(name)) is not None:
                files.setdefault(shard, []).append(name)
        return files

    def is_same_as(self, other: "OutputFolder") -> bool:
        return self.holds(f"{other._store.path}/{part_name(0)}") and self._store.is_local == other._store.is_local

    def exists(self) -> bool:
        return self._store.has(MANIFEST)

    def parquet_files(self) -> list[str]:
        """Return the names of the files that a Parquet reader would load as the folder's rows."""
        files = (name for name, info in self._store.listing().items() if info.is_file)
        return [name for name in files if name.endswith(".parquet") and not name.startswith((".", "_"))]

    def holds(self, path: str) -> bool:
        """Return whether `path`, with links resolved, names an output file in this folder."""
        file, folder = Path(path), Path(self._store.path)
        if self._store.is_local:
            file, folder = file.resolve(), folder.resolve()
        return file.parent == folder and shard_of(file.name) is not None

    def manifest(self, *, overwrite: bool) -> Manifest | None:
        """Return the manifest to resume from, or None to start anew. Raise InputError if the folder cannot be used."""
        try:
            if self._store.is_file():
                raise InputError(f"the output {self.name} is a file, and must be a folder")
            listing = self._store.listing()
            if MANIFEST not in listing:
                if foreign := [name for name in listing if name.endswith(".parquet")]:
                    raise InputError(
                        f"the output {self.name} holds {foreign[0]}, which rayform did not write; choose another folder"
                    )
            elif not overwrite:
                files = [
                    info
                    for name, info in listing.items()
                    if (shard_of(name), interim_of(name), saved_shard(name)) != (None,) * 3
                ]
                return self._read_manifest(min(info.mtime_ns or 0 for info in files) / 1e9) if files else None
        except OSError as error:
            raise InputError(f"cannot use the output {self.name}: {error}") from None
        return None

    @property
    def reuse_advice(self) -> str:
        return (
            "To keep the answers that still apply and run only the rest, run the job with "
            f"--output NEW_FOLDER --reuse {shlex.quote(self.name)}"
        )

    def of_another_job(self, changes: list[str], hint: str = "") -> InputError:
        more = [f"and {len(changes) - _SHOWN_DIFFERENCES} more"] if len(changes) > _SHOWN_DIFFERENCES else []
        return InputError(
            f"the output {self.name} is that of another job: {'; '.join(changes[:_SHOWN_DIFFERENCES] + more)}. "
            f"{hint}{self.reuse_advice}. Otherwise choose another folder, or {START_OVER}"
        )

    def footer(self, name: str) -> Footer:
        with self._store.open(name) as file:
            return Footer.read(file)

    def schema(self) -> pa.Schema | None:
        """Return the schema of the first output file with an intact footer, or None if there is none."""
        for shard in sorted(self.finished_shards()):
            with suppress(DamagedPart, FileNotFoundError):
                return self.footer(part_name(shard)).schema
        return None

    def open(self, name: str) -> pa.NativeFile:
        return self._store.open(name)

    def content(self, name: str) -> bytes:
        return self._store.read(name)

    def first_rows(self, count: int, columns: list[str], shard: int = 0) -> pa.Table:
        with self._store.open(part_name(shard)) as stream:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            batch = next(file.iter_batches(count, row_groups=[0], columns=columns, use_threads=False), None)
            return file.schema_arrow.empty_table() if batch is None else pa.Table.from_batches([batch])

    @contextmanager
    def owned(self) -> Iterator[None]:
        with ownership(self._store) as self._claim:
            yield

    def write_manifest(self, manifest: Manifest) -> None:
        self.commit(MANIFEST, _as_json(manifest.as_json()))

    def write_summary(self, summary: Summary) -> None:
        self.commit(SUMMARY, _as_json(msgspec.to_builtins(summary)))

    def write_dataset_card(self) -> None:
        """Write a dataset card, without which `datasets` would load the two JSON files instead of a lone Parquet
        file.
        """
        if not self._store.has(DATASET_CARD):
            self.commit(DATASET_CARD, _PARTS_AS_DATASET)

    def mark_finished(self) -> None:
        self.commit(SUCCESS, b"")

    def mark_unfinished(self) -> None:
        self.delete(SUCCESS)

    def mark_changing(self) -> None:
        """Delete `_SUCCESS`, the summary and the report, which go out of date once the rows change."""
        for name in (SUCCESS, SUMMARY, REPORT):
            self.delete(name)

    def _read_manifest(self, first_part_time: float) -> Manifest:
        try:
            return read_manifest(json.loads(self._store.read(MANIFEST)), first_part_time)
        except ValueError as error:
            cause = str(error) if isinstance(error, InputError) else f"its {MANIFEST} is damaged"
            raise InputError(f"cannot use the output {self.name}: {cause}; choose another, or {START_OVER}") from None

    def commit(self, name: str, content: Content) -> None:
        self._store.commit(name, content, self._require_ownership)

    def delete(self, name: str) -> None:
        self._require_ownership()
        self._store.delete(name)

    def _require_ownership(self) -> None:
        assert self._claim is not None
        self._claim.require(self._store)


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
