"""Delta, Iceberg and Hudi tables, where only a log says which Parquet files and rows still count."""

import copy
import importlib.util
import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import ClassVar, Self

from pyarrow import fs

from ...params.errors import InputError
from .base import THREADS, Format

_TABLE_OF_LOG = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_ICEBERG_VERSION = re.compile(r"v?[0-9]+(-[0-9a-f-]+)?(\.gz)?\.metadata\.json(\.gz)?|version-hint\.text")
_ADVICE = {
    "_delta_log": "name that folder alone as the input",
    ".hoodie": "export it to Parquet",
    "metadata": "name its current metadata/*.metadata.json file as the input",
}


class TableFormat(Format):
    """A format whose log lists the files of each version. It is found by `is_at`, and not by a suffix."""

    option_names = ("input_version",)
    library: ClassVar[str]
    extra: ClassVar[str]
    """The name of the pip extra of rayform that installs `library`."""
    version: int | None
    """The version that `load` read."""

    @classmethod
    @abstractmethod
    def is_at(cls, filesystem: fs.FileSystem, path: str) -> bool:
        """Return whether `path` names such a table."""

    @abstractmethod
    def load(self, location: str, path: str) -> list[str]:
        """Read the log at `input_version`, or else at the latest version, and return the paths of its data files."""

    def data_files(self, location: str, path: str) -> tuple[str, list[fs.FileInfo]]:
        """Return the folder that holds the table, and its data files, sorted by path."""
        if importlib.util.find_spec(self.library) is None:
            raise InputError(f"{path} is {self.name}; to read it, run: pip install 'rayform[{self.extra}]'")
        given = self.options.input_version
        gone = (
            "If that version was vacuumed or has expired, run the job on the current one into a new output, "
            "with reuse (--reuse OUTPUT) to keep the answers that the old output has"
        )
        try:
            paths = sorted(self.load(location, path))
        except (OSError, ValueError, NotImplementedError) as error:
            at, advice = ("", "") if given is None else (f" at version {given}", f". {gone}")
            raise InputError(f"cannot read {path} as {self.name}{at}: {error}{advice}") from None
        if not paths:
            raise InputError(f"{path} is {self.name} with no rows")
        with ThreadPoolExecutor(THREADS) as threads:
            files = list(threads.map(self.filesystem.get_file_info, paths))
        if missing := [file.path for file in files if not file.is_file]:
            raise InputError(f"version {self.version} of {path} has lost its file {missing[0]}. {gone}")
        return posixpath.commonpath([path, *paths]), files

    def unscanned(self) -> Self:
        return copy.copy(self)


def refuse_table(filesystem: fs.FileSystem, children: Iterable[fs.FileInfo]) -> None:
    """Raise an InputError if `children`, a folder's entries, include the log of a Delta, Hudi or Iceberg table."""
    for child in children:
        if child.type == fs.FileType.Directory and _is_log(filesystem, child):
            raise InputError(
                f"{PurePosixPath(child.path).parent} is {_TABLE_OF_LOG[child.base_name]} table, "
                f"whose folder also holds deleted and replaced rows; {_ADVICE[child.base_name]}"
            )


def refuse_enclosing_table(filesystem: fs.FileSystem, folder: str) -> None:
    """Raise an InputError if `folder` lies inside a Delta, Hudi or Iceberg table. No parent is listed, for speed."""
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
