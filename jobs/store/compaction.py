"""Detects an append whose new files repeat the rows of deleted input files, as after a compaction."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa

from ..sources.source import Source
from ..steps.cell_keys import cell_keys, scratch_database
from ..steps.stored_types import conformed
from .folder import OutputFolder
from .layout import ShardLayout
from .parts import DamagedPart, part_name, row_groups

REPEATED_SHARE = 0.9
"""The share of a deleted file's rows that must reappear. It is below 1, since a compaction may drop a few rows."""

_KEYS = pa.schema({"file": pa.int64(), "cells": pa.large_binary()})
_FIRST_REPEATED = """
    SELECT min(file) FROM (
        SELECT file FROM (SELECT file, key, count(*) AS copies FROM keys.old GROUP BY ALL) AS old
        LEFT JOIN (SELECT key, count(*) AS copies FROM keys.new GROUP BY ALL) AS new USING (key)
        GROUP BY file HAVING sum(least(old.copies, coalesce(new.copies, 0))) >= ? * sum(old.copies)
    )
"""


def repeated_file(
    folder: OutputFolder, layout: ShardLayout, prefix: str, vanished: Collection[str], added: Source, schema: pa.Schema
) -> str | None:
    """Return the name of a `vanished` input file whose rows nearly all reappear in `added`, or None.

    Rows are compared on the columns of `schema`, in any order.
    """
    ends = np.cumsum([file.rows for file in layout.files])
    numbers = [number for number, file in enumerate(layout.files) if file.name in vanished]

    def old_keys() -> Iterator[pa.Table]:
        for shard in (shard for shard in layout.shards if any(name in vanished for name in layout.files_of(shard))):
            last = -1
            with suppress(DamagedPart, FileNotFoundError), folder.open(part_name(shard)) as file:
                for table in filter(len, row_groups(file, [*schema.names, f"{prefix}row_index"])):
                    rows = table[f"{prefix}row_index"].to_numpy()
                    files = np.searchsorted(ends, rows, side="right")
                    is_wanted, last = np.isin(files, numbers) & (np.diff(rows, prepend=last) > 0), rows[-1]
                    yield pa.table([files, cell_keys(table.columns[:-1], len(table))], _KEYS).filter(is_wanted)

    def new_keys() -> Iterator[pa.Table]:
        for table in next(added.read_in_pieces([range(added.rows)])):
            yield pa.table(
                [np.zeros(len(table), np.int64), cell_keys(conformed(table, schema).columns, len(table))], _KEYS
            )

    with tempfile.TemporaryDirectory(prefix="rayform-") as scratch, closing(scratch_database(scratch)) as database:

        def load(name: str, tables: Iterable[pa.Table]) -> None:
            database.execute(f"CREATE TABLE keys.{name} (file BIGINT, key UHUGEINT)")
            for table in tables:
                database.register("piece", table).execute(
                    f"INSERT INTO keys.{name} SELECT file, md5_number(cells) FROM piece"
                )

        load("old", old_keys())
        load("new", new_keys())
        [(number,)] = database.execute(_FIRST_REPEATED, [REPEATED_SHARE]).fetchall()
    return None if number is None else layout.files[number].name
