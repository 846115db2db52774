"""A job's output folder: its manifest, its parts and its `_SUCCESS`. Only the job that owns it can change it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..spec.manifest import Provenance, differences
from .ownership import Claim, ownership
from .parts import Footer, part_name, shard_of
from .store import Content, Store

MANIFEST = "_manifest.json"
SUCCESS = "_SUCCESS"
START_OVER = "start over with overwrite (--overwrite)"

_SHOWN_DIFFERENCES = 5


class OutputFolder:
    """A copy in another process shares the ownership of the one that it was made from."""

    def __init__(self, location: str) -> None:
        self._store = Store(location)
        self.name = self._store.name
        self._claim: Claim | None = None

    def finished_shards(self) -> set[int]:
        """Those that have a file, sound or not."""
        return {shard for shard in map(shard_of, self._store.listing()) if shard is not None}

    def parquet_files(self) -> list[str]:
        """What readers of the folder take for its rows."""
        files = (name for name, info in self._store.listing().items() if info.is_file)
        return [name for name in files if name.endswith(".parquet") and not name.startswith((".", "_"))]

    def holds(self, path: str) -> bool:
        """Whether `path` is one of the parts here, under any spelling."""
        file, folder = Path(path), Path(self._store.path)
        if self._store.is_local:
            file, folder = file.resolve(), folder.resolve()
        return file.parent == folder and shard_of(file.name) is not None

    def earlier_runs(self, manifest: dict[str, Any], *, overwrite: bool) -> Provenance | None:
        """Those that the job of `manifest` goes on from, if any. If it may not write here, that is a ValueError."""
        try:
            if self._store.is_file():
                raise ValueError(f"the output {self.name} is a file, and must be a folder")
            listing = self._store.listing()
            if MANIFEST not in listing:
                if foreign := [name for name in listing if name.endswith(".parquet")]:
                    raise ValueError(
                        f"the output {self.name} holds {foreign[0]}, which rayform did not write; choose another folder"
                    )
            elif not overwrite and (parts := [info for name, info in listing.items() if shard_of(name) is not None]):
                return self._provenance(manifest, min(info.mtime_ns or 0 for info in parts) / 1e9)
        except OSError as error:
            raise ValueError(f"cannot use the output {self.name}: {error}") from None
        return None

    def of_another_job(self, changes: list[str]) -> ValueError:
        more = [f"and {len(changes) - _SHOWN_DIFFERENCES} more"] if len(changes) > _SHOWN_DIFFERENCES else []
        return ValueError(
            f"the output {self.name} is that of another job: {'; '.join(changes[:_SHOWN_DIFFERENCES] + more)}. "
            f"Choose another folder, or {START_OVER}"
        )

    def footer(self, name: str) -> Footer:
        with self._store.open(name) as file:
            return Footer.read(file)

    def content(self, name: str) -> bytes:
        return self._store.read(name)

    def first_rows(self, count: int, columns: list[str]) -> pa.Table:
        with self._store.open(part_name(0)) as stream:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batch = next(file.iter_batches(count, row_groups=[0], columns=columns, use_threads=False), None)
            return file.schema_arrow.empty_table() if batch is None else pa.Table.from_batches([batch])

    @contextmanager
    def owned(self) -> Iterator[None]:
        with ownership(self._store) as self._claim:
            yield

    def write_manifest(self, manifest: dict[str, Any], provenance: Provenance) -> None:
        self._commit(MANIFEST, json.dumps(manifest | msgspec.to_builtins(provenance), indent=2).encode() + b"\n")

    def write_part(self, shard: int, content: Content) -> None:
        self._commit(part_name(shard), content)

    def delete_parts(self, shards: Iterable[int]) -> None:
        for shard in sorted(shards):
            self._delete(part_name(shard))

    def mark_finished(self) -> None:
        self._commit(SUCCESS, b"")

    def mark_unfinished(self) -> None:
        self._delete(SUCCESS)

    def _provenance(self, manifest: dict[str, Any], first_part_time: float) -> Provenance:
        try:
            stored = json.loads(self._store.read(MANIFEST))
            if not (changes := differences(stored, manifest)):
                return Provenance.of_manifest(stored, first_part_time)
        except (ValueError, AttributeError, LookupError, TypeError, msgspec.ValidationError):
            changes = [f"its {MANIFEST} is damaged"]
        raise self.of_another_job(changes)

    def _commit(self, name: str, content: Content) -> None:
        self._store.commit(name, content, self._require_ownership)

    def _delete(self, name: str) -> None:
        self._require_ownership()
        self._store.delete(name)

    def _require_ownership(self) -> None:
        assert self._claim is not None
        self._claim.require(self._store)
