"""Finds the data files that a path, a URI or a glob stands for."""

import fnmatch
import functools
import importlib
import logging
import pkgutil
import re
from abc import ABCMeta
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec
from pyarrow import fs

from ...params.errors import InputError
from .base import Format
from .csv_files import CsvFiles
from .json_lines import JsonLines
from .options import ReadOptions
from .parquet import Parquet
from .table_formats import refuse_enclosing_table, refuse_table

logger = logging.getLogger("rayform")

_ADVICE = {
    re.compile(r".*\.(xls[xmb]?|ods|numbers)", re.IGNORECASE): "is a workbook; save its sheet as CSV UTF-8",
    re.compile(r".*\.(zip|7z|xz|tar|tgz|tar\.\w+)", re.IGNORECASE): "is packed in a way that is not read; unpack it",
}
_MARKER = re.compile(r"[._][^=]*|\..*|~\$.*|.*(\.crc|\.md5|\.sha\d+|_\$folder\$)")


@functools.cache
def formats() -> dict[type[Format], re.Pattern[str]]:
    """Return the formats that this package's modules define, by rank, each with the pattern of its files' names."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    members = (each for name in names for each in vars(importlib.import_module(f".{name}", __package__)).values())
    found: set[type[Format]] = {each for each in members if isinstance(each, ABCMeta) and issubclass(each, Format)}
    ranked = sorted((kind for kind in found if hasattr(kind, "suffixes")), key=lambda kind: (kind.rank, kind.name))
    return {kind: re.compile(rf".*\.({kind.suffixes})", re.IGNORECASE | re.DOTALL) for kind in ranked}


def format_of(path: str) -> type[Format] | None:
    """Return the format that a file's suffix names. Parquet is tried last, since any suffix may follow its own."""
    name = path.rpartition("/")[2]
    return next((kind for kind, pattern in reversed(formats().items()) if pattern.fullmatch(name)), None)


def input_format(path: str, filesystem: fs.FileSystem, options: ReadOptions) -> type[Format]:
    """Return the format of the input whose first file this is. An option that it would ignore is an InputError."""
    kind = format_of(path) or Parquet
    is_unknown = kind is Parquet and not _is_parquet(filesystem, path)
    if is_unknown:
        for pattern, advice in _ADVICE.items():
            if pattern.fullmatch(path):
                raise InputError(f"{path} {advice}")
    # Excel saves tab-separated text as .txt, and databases use any suffix.
    may_be_csv = is_unknown or ("input_encoding" in kind.option_names and not kind.is_opaque(path))
    if may_be_csv and options.csv_delimiter is not None:
        kind = CsvFiles
    for name in msgspec.to_builtins(options):
        if name not in kind.option_names:
            hint = "; csv_delimiter makes it CSV" * may_be_csv
            raise InputError(f"{name} does not apply to this input, which is read as {kind.name}{hint}")
    return kind


def data_files(filesystem: fs.FileSystem, pattern: str, skipped_folder: str | None) -> tuple[str, list[fs.FileInfo]]:
    """The folder that a file, folder or glob starts from, and its data files, sorted by path."""
    root = PurePosixPath(pattern)
    while (info := filesystem.get_file_info(str(root))).type == fs.FileType.NotFound and root != root.parent:
        root = root.parent
    wildcards = PurePosixPath(pattern).relative_to(root).parts  # What exists is taken as it is, even `a[1].parquet`.
    if info.is_file:
        return str(root.parent), [] if wildcards else [info]
    refuse_enclosing_table(filesystem, str(root))
    if skipped_folder is not None and root not in PurePosixPath(skipped_folder).parents:
        skipped_folder = None  # Only a folder inside the input is left out of it.
    files = {
        file.path: file
        for match in _matches(filesystem, info, wildcards)
        for file in ([match] if match.is_file else _files_in(filesystem, match.path, skipped_folder))
        if skipped_folder is None or not file.path.startswith(f"{skipped_folder}/")
    }
    return str(root), _data_among(filesystem, [files[path] for path in sorted(files)])


def _children(filesystem: fs.FileSystem, folder: str) -> list[fs.FileInfo]:
    children = filesystem.get_file_info(fs.FileSelector(folder))
    refuse_table(filesystem, children)
    return [child for child in children if not _MARKER.fullmatch(child.base_name)]


def _matches(filesystem: fs.FileSystem, start: fs.FileInfo, wildcards: tuple[str, ...]) -> Iterator[fs.FileInfo]:
    if not wildcards:
        yield start
    elif start.type == fs.FileType.Directory and re.search(r"[*?[]", "".join(wildcards)):
        if wildcards[0] == "**":
            yield from _matches(filesystem, start, wildcards[1:])
        for child in _children(filesystem, start.path):
            if wildcards[0] == "**":
                yield from _matches(filesystem, child, wildcards)
            elif fnmatch.fnmatchcase(child.base_name, wildcards[0]):
                yield from _matches(filesystem, child, wildcards[1:])
    elif start.type == fs.FileType.Directory:
        named = filesystem.get_file_info(f"{start.path}/{wildcards[0]}")
        if named.type == fs.FileType.Directory:
            _children(filesystem, start.path)  # It may be a table's folder, as in `tables/*/data`.
        if named.type != fs.FileType.NotFound:
            yield from _matches(filesystem, named, wildcards[1:])


def _files_in(filesystem: fs.FileSystem, folder: str, skipped_folder: str | None) -> Iterator[fs.FileInfo]:
    if folder != skipped_folder:
        for child in _children(filesystem, folder):
            yield from [child] if child.is_file else _files_in(filesystem, child.path, skipped_folder)


def _data_among(filesystem: fs.FileSystem, files: list[fs.FileInfo]) -> list[fs.FileInfo]:
    by_format: dict[type[Format] | None, list[fs.FileInfo]] = {kind: [] for kind in formats()}
    for file in files:
        if kind := format_of(file.path) if "." in file.base_name else Parquet:  # Hive and Athena write no suffix.
            by_format[kind].append(file)
    parquet, lines = by_format.pop(Parquet), by_format[JsonLines]
    data = next(filter(None, by_format.values()), [])
    if parquet and (not data or lines or any(_is_parquet(filesystem, file.path) for file in parquet)):  # Not a README.
        if mixed := [file for file in lines if file.extension != "json"]:
            raise InputError(f"the input has both {parquet[0].path} and {mixed[0].path}; choose one format with a glob")
        data = parquet
    if data and (others := sorted({file.path for file in files} - {file.path for file in data})):
        logger.warning(
            "skipping %d of the input's files, which are not data in its format (%s), such as %s; a glob picks others",
            len(others),
            (format_of(data[0].path) or Parquet).name,
            others[0],
        )
    return data


def _is_parquet(filesystem: fs.FileSystem, path: str) -> bool:
    """By its suffix, or else by its start."""
    if format_of(path) is Parquet:
        return True
    with filesystem.open_input_stream(path, compression=None) as stream:
        return bool(stream.read(4) == b"PAR1")
