"""Finds the data files that a path, a URI or a glob refers to."""

import fnmatch
import functools
import importlib
import logging
import pkgutil
import re
from abc import ABCMeta
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import msgspec
from pyarrow import fs

from ...params.errors import InputError
from .base import Format
from .csv_files import CsvFiles
from .documents import TEXT_COLUMN, Documents
from .image_files import ImageFiles
from .json_lines import JsonLines
from .options import ReadOptions
from .parquet import Parquet
from .table_formats import TableFormat, refuse_enclosing_table, refuse_table

logger = logging.getLogger("rayform")

_ADVICE = {
    re.compile(r".*\.numbers", re.IGNORECASE): "is a Numbers document; export it to Excel or CSV",
    re.compile(r".*\.(zip|7z|xz|tar|tgz|tar\.\w+)", re.IGNORECASE): "is packed in a way that is not read; unpack it",
}
# Hidden files, Office's locks, checksums, and what Hadoop, Spark, Hive, Impala, Python and macOS leave among data.
_MARKER = re.compile(r"\..*|~\$.*|.*(\.crc|\.md5|\.sha\d+|\._COPYING_|_\$folder\$)")
_MARKER_FILE = re.compile(r"_[^.]*|_(manifest|metadata|schema|summary)\.json|_(SUCCESS|committed|started)[._].*")
_WORK_FOLDER = re.compile(
    r"_temporary.*|_(tmp|task_tmp)([._-].*)?|_(spark_metadata|logs|impala_insert_staging|symlink_format_manifest)"
    r"|__(MACOSX|pycache__|magic.*)"
)


@functools.cache
def _classes() -> list[type[Format]]:
    """Return every concrete `Format` subclass that this package's modules define."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    members = (each for name in names for each in vars(importlib.import_module(f".{name}", __package__)).values())
    found: set[type[Format]] = {each for each in members if isinstance(each, ABCMeta) and issubclass(each, Format)}
    return sorted((kind for kind in found if not kind.__abstractmethods__), key=lambda kind: kind.name)


@functools.cache
def formats() -> dict[type[Format], re.Pattern[str]]:
    """Map each file format to a pattern for its file names. In a folder of several, earlier formats are preferred."""
    ranked = sorted((kind for kind in _classes() if not issubclass(kind, TableFormat)), key=lambda kind: kind.rank)
    return {kind: re.compile(rf".*\.({kind.suffixes})", re.IGNORECASE | re.DOTALL) for kind in ranked}


def table_format(filesystem: fs.FileSystem, path: str, options: ReadOptions) -> type[TableFormat] | None:
    """Return the table format, such as Delta, of `path`, or None if it is not a table."""
    for kind in _classes():
        if issubclass(kind, TableFormat) and kind.is_at(filesystem, path):
            _require_options(kind, options)
            return kind
    return None


def format_of(path: str) -> type[Format] | None:
    """Return the format that a file's suffix names. Parquet is tried last, since any suffix may follow its own."""
    name = path.rpartition("/")[2]
    return next((kind for kind, pattern in reversed(formats().items()) if pattern.fullmatch(name)), None)


def input_format(path: str, filesystem: fs.FileSystem, options: ReadOptions) -> type[Format]:
    """Return an input's format, given its first file. Raise InputError for options that the format does not use."""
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
    _require_options(kind, options, "input_exclude", hint="; csv_delimiter makes it CSV" * may_be_csv)
    return kind


def _require_options(kind: type[Format], options: ReadOptions, *also: str, hint: str = "") -> None:
    for name in msgspec.to_builtins(options):
        if name not in (*kind.option_names, *also):
            raise InputError(f"{name} does not apply to this input, which is read as {kind.name}{hint}")


def data_files(
    filesystem: fs.FileSystem, pattern: str, outputs: Sequence[str], options: ReadOptions, needed: Collection[str] = ()
) -> tuple[str, list[fs.FileInfo]]:
    """Return the folder that a file, folder or glob starts from, and its data files, sorted by path.

    `outputs` are output folders to skip inside the input: first the job's own, and then any that it reuses.
    """
    root = PurePosixPath(pattern)
    while (info := filesystem.get_file_info(str(root))).type == fs.FileType.NotFound and len(root.parts) > 1:
        root = root.parent
    if info.type == fs.FileType.NotFound:
        raise FileNotFoundError(f"found no bucket {root}")
    wildcards = PurePosixPath(pattern).relative_to(root).parts  # An existing path is literal, even `a[1].parquet`.
    if info.is_file:
        return str(root.parent), [] if wildcards else [info]
    refuse_enclosing_table(filesystem, str(root))
    walk = _Walk(filesystem, root, outputs, options)
    files = {file.path: file for match in walk.matches(info, wildcards) for file in walk.files_in(match)}
    if walk.excluded:
        logger.warning("input_exclude leaves out %d names, such as %s", len(walk.excluded), min(walk.excluded))
    return str(root), _data_among(filesystem, root, [files[path] for path in sorted(files)], options, needed)


class _Walk:
    """Lists the folders under an input's root."""

    def __init__(self, filesystem: fs.FileSystem, root: PurePosixPath, outputs: Sequence[str], options: ReadOptions):
        self._filesystem, self._options, self._outputs = filesystem, options, outputs
        # Only an output inside the input is left out of it.
        self._skipped = {output for output in outputs if root in PurePosixPath(output).parents}
        self.excluded: set[str] = set()

    def matches(self, start: fs.FileInfo, wildcards: tuple[str, ...]) -> Iterator[fs.FileInfo]:
        if start.path in self._skipped:
            return
        if not wildcards:
            yield start
        elif start.type == fs.FileType.Directory and re.search(r"[*?[]", "".join(wildcards)):
            if wildcards[0] == "**":
                yield from self.matches(start, wildcards[1:])
            for child in self._children(start.path):
                if wildcards[0] == "**":
                    yield from self.matches(child, wildcards)
                elif fnmatch.fnmatchcase(child.base_name, wildcards[0]):
                    yield from self.matches(child, wildcards[1:])
        elif start.type == fs.FileType.Directory:
            named = self._filesystem.get_file_info(f"{start.path}/{wildcards[0]}")
            if named.type == fs.FileType.Directory:
                self._children(start.path)  # It may be a table's folder, as in `tables/*/data`.
            if named.type != fs.FileType.NotFound:
                yield from self.matches(named, wildcards[1:])

    def files_in(self, start: fs.FileInfo) -> Iterator[fs.FileInfo]:
        if start.is_file:
            yield start
        elif start.path not in self._skipped:
            for child in self._children(start.path):
                yield from self.files_in(child)

    def _children(self, folder: str) -> list[fs.FileInfo]:
        children = {}
        for child in self._filesystem.get_file_info(fs.FileSelector(folder)):
            try:
                children[child.base_name] = child
            except UnicodeDecodeError as error:  # Arrow can open no such file.
                name = error.object.decode(errors="backslashreplace")
                if not _MARKER.fullmatch(name) and (format_of(name) or "." not in name):
                    raise InputError(f"the name of {folder}/{name} is not UTF-8; rename it") from None
        refuse_table(self._filesystem, children.values())
        if self._is_output(children):
            if "_SUCCESS" not in children and folder not in self._outputs[:1]:
                raise InputError(
                    f"{folder} is the output of an unfinished job, since it has no _SUCCESS, so rows may be missing; "
                    "finish that job, or copy its part files to another folder"
                )
            children = {name: child for name, child in children.items() if not name.startswith("_")}
        kept = []
        for name, child in children.items():
            if not (_MARKER.fullmatch(name) or (_MARKER_FILE if child.is_file else _WORK_FOLDER).fullmatch(name)):
                kept.append(child)
        self.excluded.update(child.path for child in kept if self._options.excludes(child.base_name))
        return [child for child in kept if child.path not in self.excluded]

    def _is_output(self, children: Mapping[str, fs.FileInfo]) -> bool:
        """Return whether `children` are the contents of a rayform output folder, and not another tool's with a
        manifest.
        """
        if (manifest := children.get("_manifest.json")) is None or not manifest.is_file:
            return False
        with self._filesystem.open_input_stream(manifest.path) as file:
            return b'"shard_rows"' in file.read()


def _data_among(
    filesystem: fs.FileSystem,
    root: PurePosixPath,
    files: list[fs.FileInfo],
    options: ReadOptions,
    needed: Collection[str],
) -> list[fs.FileInfo]:
    """Choose the input's format, and return the files in it. Names such as `_notes.json` do not affect the choice."""
    by_format: dict[type[Format], list[fs.FileInfo]] = {kind: [] for kind in formats()}
    for file in files:
        if kind := format_of(file.path) if "." in file.base_name else Parquet:  # Hive and Athena write no suffix.
            by_format[kind].append(file)
    if options.csv_delimiter is not None:  # Text files may then be CSV, but a PDF beside them is not.
        by_format[Documents] = [file for file in by_format[Documents] if not Documents.is_opaque(file.path)]
    elif TEXT_COLUMN in needed and any(Documents.is_opaque(file.path) for file in by_format[Documents]):
        by_format[ImageFiles] = []  # They have no text. A saved web page brings its own, for example.
    start = len(str(root))
    plain = {kind: [file for file in own if "/_" not in file.path[start:]] for kind, own in by_format.items()}
    plain[Parquet] = plain[Parquet] if any(_is_parquet(filesystem, file.path) for file in plain[Parquet]) else []
    deciding = dict(plain if any(plain.values()) else by_format)
    parquet, lines = deciding.pop(Parquet), deciding[JsonLines]
    kind = next((kind for kind, own in deciding.items() if own), Parquet)
    if parquet and (lines or any(_is_parquet(filesystem, file.path) for file in parquet)):  # Not just a README.
        if mixed := [file for file in lines if file.extension != "json"]:
            raise InputError(f"the input has both {parquet[0].path} and {mixed[0].path}; choose one format with a glob")
        kind = Parquet
    data = by_format[kind]
    if data and (others := sorted({file.path for file in files} - {file.path for file in data})):
        logger.warning(
            "skipping %d of the input's files, which are not data in its format (%s), such as %s; a glob picks others",
            len(others),
            kind.name,
            others[0],
        )
    return data


def _is_parquet(filesystem: fs.FileSystem, path: str) -> bool:
    """Return whether a file is Parquet, by its suffix or else by its first bytes."""
    if format_of(path) is Parquet:
        return True
    with filesystem.open_input_stream(path, compression=None) as stream:
        return bool(stream.read(4) == b"PAR1")
