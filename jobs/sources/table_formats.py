"""Tells the folders of Delta, Hudi and Iceberg tables, where only a log says which Parquet files still count."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath

from pyarrow import fs

from ...params.errors import InputError

_TABLE_OF_LOG = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_ICEBERG_VERSION = re.compile(r"v?[0-9]+(-[0-9a-f-]+)?(\.gz)?\.metadata\.json(\.gz)?|version-hint\.text")


def refuse_table(filesystem: fs.FileSystem, children: Iterable[fs.FileInfo]) -> None:
    """Raise an InputError if these are the children of a table's folder."""
    for child in children:
        if child.type == fs.FileType.Directory and _is_log(filesystem, child):
            raise InputError(
                f"{PurePosixPath(child.path).parent} is {_TABLE_OF_LOG[child.base_name]} table, "
                "whose folder also holds deleted and replaced rows; export it to Parquet"
            )


def refuse_enclosing_table(filesystem: fs.FileSystem, folder: str) -> None:
    """Raise an InputError if a folder above this one is a table's. None is listed, since any may be huge."""
    above: list[PurePath] = list(PurePosixPath(folder).parents)
    if isinstance(filesystem, fs.LocalFileSystem):
        above += Path(folder).resolve().parents
    for parent in dict.fromkeys(above):
        if parent.parts:
            with suppress(OSError):  # Credentials are often good for one prefix only.
                refuse_table(filesystem, filesystem.get_file_info([str(parent / log) for log in _TABLE_OF_LOG]))


def _is_log(filesystem: fs.FileSystem, folder: fs.FileInfo) -> bool:
    if folder.base_name != "metadata":
        return folder.base_name in _TABLE_OF_LOG
    files = filesystem.get_file_info(fs.FileSelector(folder.path))  # Anyone may have a folder of that name.
    return any(_ICEBERG_VERSION.fullmatch(file.base_name) for file in files)
