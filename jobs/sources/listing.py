"""Finds the data files that a path, a URI or a glob stands for."""

import fnmatch
import logging
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

import msgspec
from pyarrow import fs

from ...params.errors import InputError
from .base import Format
from .csv_files import CsvFiles
from .image_files import ImageFiles
from .json_lines import JsonLines
from .options import ReadOptions
from .parquet import Parquet
from .table_formats import refuse_enclosing_table, refuse_table
from .text_files import TextFiles

logger = logging.getLogger("rayform")

_PARQUET = re.compile(r"[^.]*|.*\.(parquet|parq|pq)(\.\w+)?", re.IGNORECASE)  # Hive and Athena write no suffix.
_JSON_LINES = re.compile(r".*\.(jsonl|ndjson|json)(\.(gz|bz2|zst|lz4))?", re.IGNORECASE)
_IMAGE = re.compile(r".*\.(png|jpe?g|jfif|webp|tiff?|bmp|gif)", re.IGNORECASE)
_CSV = re.compile(r".*\.(csv|tsv|tab|psv)(\.(gz|bz2|zst|lz4))?", re.IGNORECASE)
_TEXT = re.compile(r".*\.(txt|md|markdown)(\.(gz|bz2|zst|lz4))?", re.IGNORECASE)
_ADVICE = {
    re.compile(r".*\.(xls[xmb]?|ods|numbers)", re.IGNORECASE): "is a workbook; save its sheet as CSV UTF-8",
    re.compile(r".*\.(zip|7z|xz|tar|tgz|tar\.\w+)", re.IGNORECASE): "is packed in a way that is not read; unpack it",
}
_MARKER = re.compile(r"[._][^=]*|\..*|.*(\.crc|\.md5|\.sha\d+|_\$folder\$)")


def format_of(path: str) -> type[Format]:
    if _IMAGE.fullmatch(path):
        return ImageFiles
    if _JSON_LINES.fullmatch(path):
        return JsonLines
    if _PARQUET.fullmatch(PurePosixPath(path).name):
        return Parquet
    return CsvFiles if _CSV.fullmatch(path) else TextFiles if _TEXT.fullmatch(path) else Parquet


def reader_for(path: str, filesystem: fs.FileSystem, options: ReadOptions) -> Format:
    """For the input whose first file this is. An option that it would ignore is an InputError."""
    kind, given = format_of(path), msgspec.to_builtins(options)
    is_unknown = kind is Parquet and not _is_parquet(filesystem, path)
    if is_unknown:
        for pattern, advice in _ADVICE.items():
            if pattern.fullmatch(path):
                raise InputError(f"{path} {advice}")
    if options.csv_delimiter is not None and (kind is TextFiles or is_unknown):
        kind = CsvFiles  # Excel saves tab-separated text as .txt, and databases use any suffix.
    for name in given:
        if kind is not CsvFiles and (kind is not TextFiles or name != "input_encoding"):
            hint = "; csv_delimiter makes it CSV" * (kind is TextFiles or is_unknown)
            raise InputError(f"{name} does not apply to this input, which is read as {kind.name}{hint}")
    return kind(filesystem, options)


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
    lines = [file for file in files if format_of(file.path) is JsonLines]
    parquet = [file for file in files if _PARQUET.fullmatch(file.base_name) and format_of(file.path) is Parquet]
    images, sheets, texts = (
        [file for file in files if format_of(file.path) is kind] for kind in (ImageFiles, CsvFiles, TextFiles)
    )
    if (images or sheets or texts) and not any(_is_parquet(filesystem, file.path) for file in parquet):
        parquet = []  # Such as a README.
    if parquet and (mixed := [file for file in lines if file.extension != "json"]):
        raise InputError(f"the input has both {parquet[0].path} and {mixed[0].path}; choose one format with a glob")
    data = parquet or lines or images or sheets or texts
    if data and (others := sorted({file.path for file in files} - {file.path for file in data})):
        logger.warning(
            "skipping %d of the input's files, which are not data in its format (%s), such as %s; a glob picks others",
            len(others),
            format_of(data[0].path).name,
            others[0],
        )
    return data


def _is_parquet(filesystem: fs.FileSystem, path: str) -> bool:
    """By its suffix, or else by its start."""
    if "." in (name := PurePosixPath(path).name) and _PARQUET.fullmatch(name):
        return True
    with filesystem.open_input_stream(path, compression=None) as stream:
        return bool(stream.read(4) == b"PAR1")
