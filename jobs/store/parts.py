"""Names, reads and writes output files ("parts"), one Parquet file per shard.

A file's footer records what it was made from, so checking it needs no rows.
"""

import base64
import bisect
import hashlib
import itertools
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..sources.tables import Digest
from .answer_counts import AnswerCounts
from .summary import Summary

_PART = re.compile(r"part-([0-9]{6,})\.parquet")
_INTERIM = re.compile(r"\.part-([0-9]{6,})\.stage-([0-9]+)")
_SAVED = re.compile(r"\.part-([0-9]{6,})\.saved-[0-9a-f]+")
_STAMP = b"rayform"
_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # The footer's length, and the magic.
_TAIL_BYTES = 64 * 1024  # Most footers fit, and then take one request.


class DamagedPart(Exception):
    """An output file is truncated or corrupt."""


class Stamp(msgspec.Struct, kw_only=True):
    """rayform's metadata in a file's footer."""

    output: str
    """The `id` of the output that the file belongs to, as in the manifest."""
    first_row: int
    digests: list[str]
    """A digest of the shard's input rows for each input file. For an opaque file, such as an image, it is of the
    bytes.
    """
    summary: Summary = msgspec.field(default_factory=Summary)
    answers: dict[str, AnswerCounts] = {}
    """Counts of each step's answer values, from which the warnings at the end of a run are computed."""
    retry: int = 0
    """The number of the last retry that processed this file, or 0."""
    unreadable: list[int] = []
    """The row_index of each row that the input's reader refused. Its cells may be in the wrong columns."""
    done: list[str] = []
    """In an interim file, the steps that have run."""
    asked: list[int] = []
    copied: list[int] = []
    """In an interim file of a job with `reuse`, the rows with a copied answer. `asked` has those that needed a
    request.
    """
    retried: dict[int, list[int]] | None = None
    """The rows that each retry ran, if that is known."""
    hidden: dict[str, dict[int, str]] = {}
    """By step and row_index, a digest of what the step read that the cells do not hold, such as an image's bytes."""
    hashed_as: bytes | None = None
    """The serialized input schema that `digests` were computed with, if the file's types have been widened since."""

    def digest_schema(self, schema: pa.Schema, prefix: str) -> pa.Schema:
        """Return the schema to cast input rows to so that they hash to `digests`. `schema` is the file's own."""
        return pa.ipc.read_schema(pa.py_buffer(self.hashed_as)) if self.hashed_as else input_schema(schema, prefix)


class Footer(msgspec.Struct, kw_only=True):
    schema: pa.Schema
    samples: int
    stamp: Stamp | None
    """rayform's footer metadata, or None for a format 1 file or one that another program wrote."""
    sha256: str

    @classmethod
    def read(cls, file: pa.NativeFile) -> Self:
        """Read a Parquet file's footer. Raise DamagedPart if the file is corrupt; an OSError means that storage
        failed.
        """
        size = file.size()
        tail = file.read_at(min(size, _TAIL_BYTES), max(0, size - _TAIL_BYTES)) if size else b""
        length = int.from_bytes(tail[-_TRAILER_BYTES : -len(_MAGIC)], "little") + _TRAILER_BYTES
        if not tail.endswith(_MAGIC) or length > size:
            raise DamagedPart("is cut short")
        footer = tail[-length:] if length <= len(tail) else file.read_at(length, size - length)
        try:
            metadata = pq.read_metadata(pa.BufferReader(footer))
            schema = _schema_as_written(metadata)
            # A program that reads a part and writes it again moves the stamp into the schema.
            stamp = None if _STAMP in (schema.metadata or {}) else (metadata.metadata or {}).get(_STAMP)
            parsed = cls(
                schema=schema,
                samples=metadata.num_rows,
                stamp=None if stamp is None else msgspec.json.decode(stamp, type=Stamp),
                sha256=hashlib.sha256(footer).hexdigest(),
            )
        except (OSError, ValueError, pa.ArrowException, msgspec.DecodeError):
            raise DamagedPart("has a damaged footer") from None
        if _end_of_rows(metadata) > size - length:
            raise DamagedPart("is cut short")
        return parsed


def part_name(shard: int) -> str:
    return f"part-{shard:06}.parquet"


def shard_of(name: str) -> int | None:
    match = _PART.fullmatch(name)
    return int(match[1]) if match and part_name(int(match[1])) == name else None


def interim_name(shard: int, stage: int) -> str:
    """Name the hidden file that holds a shard's rows from the end of one stage until the end of the next."""
    return f".part-{shard:06}.stage-{stage}"


def interim_of(name: str) -> tuple[int, int] | None:
    """Return the shard and the stage of an interim file."""
    return (int(match[1]), int(match[2])) if (match := _INTERIM.fullmatch(name)) else None


def saved_name(shard: int) -> str:
    """Return a new unique name for a hidden file that saves finished requests of an unfinished shard."""
    return f".part-{shard:06}.saved-{uuid.uuid4().hex}"


def saved_shard(name: str) -> int | None:
    return int(match[1]) if (match := _SAVED.fullmatch(name)) else None


def row_digests(files: Mapping[str, Sequence[int]], rows: Iterable[pa.Table]) -> dict[str, str]:
    """Hash the rows of each input file. `files` has their row_index, and `rows` their cells, in any pieces."""
    ends, digests = list(itertools.accumulate(map(len, files.values()))), [Digest() for _ in files]
    start = 0
    for table in rows:
        first, stop = start, start + len(table)
        while first < stop:
            file = bisect.bisect_right(ends, first)
            digests[file].add(table.slice(first - start, ends[file] - first))
            first = ends[file]
        start = stop
    return dict(zip(files, map(str, digests), strict=True))


def input_schema(schema: pa.Schema, prefix: str) -> pa.Schema:
    """Return the input's columns from an output file's schema: those before `row_index`."""
    return pa.schema(list(schema)[: schema.get_field_index(f"{prefix}row_index")], schema.metadata)


def write(file: pa.NativeFile, tables: Iterable[pa.Table], schema: pa.Schema, stamp: Stamp, prefix: str) -> None:
    """Stream `tables` into an output file, one row group each, and add their counts to `stamp` in its footer."""
    # The writer cannot slice a view type that is inside a struct, so it gets those unsliced and in one batch.
    views = [field for field in schema if pa.types.is_nested(field.type) and "_view" in str(field.type)]
    batch_size = 2**30 if views else None
    with pq.ParquetWriter(
        file, schema, compression="zstd", write_batch_size=batch_size, write_page_checksum=True
    ) as writer:
        for table in tables:
            for field in views if len(table) else ():
                whole = pa.concat_arrays(table[field.name].chunks)
                table = table.set_column(schema.get_field_index(field.name), field, whole)
            writer.write_table(table)
            stamp.summary.add(Summary.of_shard(table, prefix))
        writer.add_key_value_metadata({_STAMP: msgspec.json.encode(stamp)})


def row_groups(file: pa.NativeFile, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Read a file one row group at a time, and verify its pages' checksums."""
    try:
        reader = pq.ParquetFile(file, page_checksum_verification=True)
        for number in range(reader.num_row_groups):
            yield reader.read_row_group(number, columns, use_threads=False)
        if not reader.num_row_groups:
            yield reader.read(columns)
    except (OSError, pa.ArrowException) as error:
        raise DamagedPart(f"cannot be read ({error})") from None


def _schema_as_written(metadata: pq.FileMetaData) -> pa.Schema:
    """Return the Arrow schema that a file was written with. Reading changes some details, such as list item names."""
    written = (metadata.metadata or {}).get(b"ARROW:schema")
    if written is None:
        return metadata.schema.to_arrow_schema()
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))


def _end_of_rows(metadata: pq.FileMetaData) -> int:
    if not metadata.num_rows or not metadata.num_row_groups:
        return 0
    last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
    return int((last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size)
