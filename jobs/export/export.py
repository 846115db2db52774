"""Validates an export, and writes its file atomically."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from tqdm import tqdm

from ...params.errors import InputError
from ..files.filesystems import locate
from ..files.paths import without_secrets
from ..report.output import Folder
from ..store.directory import Store
from .columns import Column, flat_columns
from .formats import WRITERS, require_fit_for_excel

logger = logging.getLogger("rayform")


def export(output: str, file: str, wanted: Sequence[str] = (), *, partial: bool = False, use_tqdm: bool = False) -> int:
    """Write an output's rows to `file`, and return their number. `partial` allows an output that lacks rows."""
    filesystem, location = locate(file)
    path = PurePosixPath(location)
    if (write := WRITERS.get(path.suffix.lower())) is None:
        raise InputError(f"{without_secrets(file)} must end in one of {', '.join(WRITERS)}")
    folder = Folder(output)
    if folder.schema is None:
        raise InputError(f"{folder.name} has no rows yet")
    _require_safe_place(folder, path, filesystem.get_file_info(location).size)
    if not partial:
        _require_all_rows(folder)
    if not folder.has_success:
        logger.warning("%s has no _SUCCESS: its job has not finished, or too few rows are valid", folder.name)
    columns = flat_columns(folder.schema, wanted)
    if path.suffix.lower() == ".xlsx":
        require_fit_for_excel(folder.samples, len(columns))
    names = [column.name for column in columns]
    target = Store(file)
    target.path, target.name = str(path.parent), without_secrets(file).rpartition("/")[0] or "."
    target.create()
    with tqdm(total=folder.samples, unit=" rows", unit_scale=True, delay=1, leave=False, disable=not use_tqdm) as bar:
        target.commit(path.name, lambda stream: write(stream, names, _rows(folder, columns, bar)), lambda: None)
    return folder.samples


def _rows(folder: Folder, columns: list[Column], bar: Any) -> Iterator[Sequence[Any]]:
    for _, rows in folder.batches(list(dict.fromkeys(column.path[0] for column in columns))):
        yield from zip(*(column.values(rows) for column in columns), strict=True)
        bar.update(len(rows))


def _require_safe_place(folder: Folder, path: PurePosixPath, size: int | None) -> None:
    if str(path.parent) == folder.store.path and not path.name.startswith("_"):
        raise InputError(f"readers of {folder.name} would take {path.name} for Parquet; export to another folder")
    if any((PurePosixPath(name).name, length) == (path.name, size) for name, length in folder.job.files.items()):
        raise InputError(f"{path.name} is the job's input; export to another file")


def _require_all_rows(folder: Folder) -> None:
    for part, damage in folder.left_out.items():
        raise InputError(f"{part} in {folder.name} {damage}; run the job again, or set --partial to export the rest")
    rows, last = 0, -1
    for _, batch in folder.batches([folder.job.prefix + "row_index"]):
        indexes = np.asarray(batch[0])
        rows, last = rows + int(np.count_nonzero(np.diff(indexes, prepend=last))), indexes[-1]
    if rows < folder.job.rows:
        raise InputError(
            f"{folder.name} has {rows:,} of its {folder.job.rows:,} rows; finish the job, or set --partial"
        )
