"""A job's output folder. A file in it is whole or absent, so its listing is all the state that a job has."""

import json
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ..spec.manifest import differences
from ..storage.filesystems import locate
from ..storage.paths import without_secrets

MANIFEST = "_manifest.json"
SUCCESS = "_SUCCESS"

_SHARD = re.compile(r"part-([0-9]{6,})\.parquet")
_DRAFT = re.compile(r"\.rayform-[0-9a-f]{32}\.tmp")
_SHOWN_DIFFERENCES = 5


def shard_name(shard: int) -> str:
    return f"part-{shard:06}.parquet"


class OutputFolder:
    def __init__(self, location: str) -> None:
        self.name = without_secrets(location)
        self._filesystem, self._path = locate(location)

    def finished_shards(self) -> set[int]:
        return {int(match[1]) for name in self._names() if (match := _SHARD.fullmatch(name))}

    def owns(self, path: str) -> bool:
        """Whether `path` is one of the shards here, under any spelling."""
        file, folder = Path(path), Path(self._path)
        if isinstance(self._filesystem, fs.LocalFileSystem):
            file, folder = file.resolve(), folder.resolve()
        return file.parent == folder and _SHARD.fullmatch(file.name) is not None

    def require_usable(self, manifest: dict[str, Any], *, overwrite: bool) -> None:
        """Raise a ValueError unless the job that `manifest` describes may write here. It changes nothing."""
        try:
            if self._filesystem.get_file_info(self._path).is_file:
                raise ValueError(f"the output {self.name} is a file, and must be a folder")
            names = self._names()
            if MANIFEST not in names:
                if foreign := [name for name in names if name.endswith(".parquet")]:
                    raise ValueError(
                        f"the output {self.name} holds {foreign[0]}, which rayform did not write; choose another folder"
                    )
            elif not overwrite and any(map(_SHARD.fullmatch, names)):
                self._require_same_job(manifest)
        except OSError as error:
            raise ValueError(f"cannot use the output {self.name}: {error}") from None

    def begin(self, manifest: dict[str, Any], *, overwrite: bool) -> None:
        try:
            if self._filesystem.get_file_info(self._path).type == fs.FileType.NotFound:
                self._filesystem.create_dir(self._path)
            names = self._names()
            # In this order, a crash at any point leaves a folder that is true to its manifest.
            self._delete([name for name in names if name == SUCCESS or _DRAFT.fullmatch(name)])
            self._delete([name for name in names if overwrite and _SHARD.fullmatch(name)])
            self._commit(MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
        except OSError as error:
            raise ValueError(f"cannot use the output {self.name}: {error}") from None

    def write_shard(self, shard: int, table: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        # The writer cannot slice a view type that is inside a struct, so it gets those unsliced and in one batch.
        for position, field in enumerate(table.schema):
            if pa.types.is_nested(field.type) and "_view" in str(field.type) and len(table):
                table = table.set_column(position, field, pa.concat_arrays(table.column(position).chunks))
        pq.write_table(table, buffer, compression="zstd", write_batch_size=max(1024, len(table)))
        self._commit(shard_name(shard), buffer.getvalue())

    def read_shard(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        try:
            with self._filesystem.open_input_file(f"{self._path}/{shard_name(shard)}") as file:
                return pq.ParquetFile(file).read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise ValueError(
                f"cannot read {shard_name(shard)} in {self.name}; delete it to have its rows run again: {error}"
            ) from None

    def mark_finished(self) -> None:
        self._commit(SUCCESS, b"")

    def _require_same_job(self, manifest: dict[str, Any]) -> None:
        with self._filesystem.open_input_stream(f"{self._path}/{MANIFEST}") as stream:
            try:
                changes = differences(json.loads(stream.read()), manifest)
            except (ValueError, AttributeError, LookupError, TypeError):
                changes = [f"its {MANIFEST} is damaged"]
        if changes:
            more = [f"and {len(changes) - _SHOWN_DIFFERENCES} more"] if len(changes) > _SHOWN_DIFFERENCES else []
            raise ValueError(
                f"the output {self.name} is that of another job: {'; '.join(changes[:_SHOWN_DIFFERENCES] + more)}. "
                "Choose another folder, or start over with overwrite (--overwrite)"
            )

    def _names(self) -> list[str]:
        listing = self._filesystem.get_file_info(fs.FileSelector(self._path, allow_not_found=True))
        return sorted(info.base_name for info in listing)

    def _delete(self, names: list[str]) -> None:
        for name in names:
            self._filesystem.delete_file(f"{self._path}/{name}")

    def _commit(self, name: str, content: bytes | pa.Buffer) -> None:
        draft = f"{self._path}/.rayform-{uuid.uuid4().hex}.tmp"
        try:
            with self._filesystem.open_output_stream(draft) as stream:
                stream.write(content)
            if isinstance(self._filesystem, fs.LocalFileSystem):
                with Path(draft).open("rb") as file:
                    os.fsync(file.fileno())  # Otherwise a power cut could keep the new name and lose the bytes.
            self._filesystem.move(draft, f"{self._path}/{name}")
        except OSError as error:
            with suppress(OSError):
                self._filesystem.delete_file(draft)
            raise OSError(f"cannot write {name} in {self.name}: {error}") from None
