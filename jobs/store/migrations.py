"""Everything about older folder formats. An older folder resumes as it began, and no other module knows how it differs.

| format | release | what it lacks |
|---|---|---|
| 1 | 0.1 | the manifest's `id` and `started_at`, and rayform's metadata in the footers of the output files |
| 2 | 0.2 | each step's `defaults`, a `reasoning_parser` of none, `has_only_text_files`, and some reading options |
"""

import copy
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
import pyarrow as pa

from ...params.errors import InputError
from ...params.reasoning import NO_PARSER
from ..sources.csv_files import CsvFiles
from ..sources.documents import PLAIN_SUFFIXES, Documents
from ..sources.listing import format_of
from ..sources.options import ReadOptions
from ..sources.source import InputFile, Source
from ..sources.tables import take
from ..steps.stored_types import conformed
from ..steps.task import without_defaults
from . import parts
from .layout import ShardLayout
from .manifest import FORMAT, Manifest, recorded_engine
from .summary import Summary

_DEFAULTS_BEFORE_FORMAT_3 = {
    "temperature": 1.0,
    "seed": 0,
    "answer_prefix": "",
    "merge": "first",
    "chunk_rows_repeat_the_text": True,
}
_UNREAD_BEFORE_FORMAT_3 = ("*.xlsx", "*.xlsm", "*.xlsb", "*.xls", "*.ods", "_*")  # Workbooks may hide the others.
_MOST_LINES_ABOVE_A_HEADER = 64


def read_manifest(stored: dict[str, Any], first_part_time: float | None = None) -> Manifest:
    """Read a manifest of any format. One that is damaged, or from a later release, is an InputError.

    Args:
        stored: The JSON value of `_manifest.json`.
        first_part_time: When the oldest output file was written, which stands in for a missing `started_at`.
    """
    try:
        if (number := stored["format"]) not in range(1, FORMAT + 1):
            raise InputError(f"its manifest has format {number}, and this version of rayform reads up to {FORMAT}")
        if number < 2:
            started_at = datetime.fromtimestamp(first_part_time or 0).astimezone().isoformat(timespec="seconds")
            stored = stored | {"id": uuid.uuid4().hex, "started_at": started_at}
        if number < 3:
            stored = copy.deepcopy(stored) | {"defaults": dict(_DEFAULTS_BEFORE_FORMAT_3)}
            stored["engine"] = {"reasoning_parser": NO_PARSER} | recorded_engine(stored["engine"])
            for run in (stored["task"], *stored.get("retries", ())):
                run["sampling_params"] = without_defaults(run["sampling_params"])
            if "csv_delimiter" not in stored and not all(Documents.is_opaque(each["name"]) for each in stored["input"]):
                stored["has_only_text_files"] = True
        return Manifest.from_json(stored)
    except InputError:
        raise
    except (ValueError, AttributeError, LookupError, TypeError, msgspec.ValidationError):
        raise InputError("its _manifest.json is damaged") from None


def read_journal_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Read the settings in a `run-batch` journal. One from 0.2, which lacks `hf_overrides`, has no default parser."""
    return (
        stored if "hf_overrides" in stored else stored | {"reasoning_parser": stored["reasoning_parser"] or NO_PARSER}
    )


class _TextFiles(Documents):
    """A reader that decodes text files as release 0.2 did, since the digests of finished rows depend on that."""

    suffixes = PLAIN_SUFFIXES

    def decoded(self, name: str, content: bytes) -> str:
        try:
            return content.decode(self.options.encoding).removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(self.options.undecodable(name)) from None


def restrict_input(manifest: Manifest, listing: Source) -> None:
    """Limit an input to its plain text files if release 0.2, which read no other documents, began its output."""
    if manifest.has_only_text_files:
        listing.read_as(_TextFiles)


def added_reading(manifest: Manifest, open_input: Callable[[dict[str, Any]], Source]) -> dict[str, Any]:
    """Return the reading options to add to a manifest's, so that the input has the files and rows that it records.

    Earlier releases skipped more names, guessed where a CSV file's header is, and took its backslashes for text.
    """
    if manifest.format >= 3:
        return {}
    added: dict[str, Any] = {}
    logger = logging.getLogger("rayform")
    was_disabled, logger.disabled = logger.disabled, True  # Only the reading that is chosen may warn.
    try:
        listing, names = open_input(manifest.reading), [file.name for file in manifest.input]
        for glob in _UNREAD_BEFORE_FORMAT_3:
            excludes = ReadOptions(input_exclude=[glob]).excludes
            if any(map(excludes, listing.versions)) and not any(map(excludes, names)):
                added.setdefault("input_exclude", []).append(glob)
                listing = open_input(manifest.reading | added)
        for file in manifest.input:
            is_csv = format_of(file.name) is CsvFiles or "csv_delimiter" in manifest.reading
            if is_csv and file.name in listing.versions and not _reads_as(listing, file):
                added |= _csv_options(file, manifest.reading | added, open_input)
    finally:
        logger.disabled = was_disabled
    return added


def _csv_options(
    file: InputFile, reading: dict[str, Any], open_input: Callable[[dict[str, Any]], Source]
) -> dict[str, Any]:
    """Find the options that give a CSV file its recorded number of rows. For an edited file there may be none."""
    skips: list[dict[str, Any]] = [{}]
    if isinstance(by_file := reading.get("csv_skip_lines", {}), dict):
        skips += ({"csv_skip_lines": by_file | {file.name: count}} for count in range(_MOST_LINES_ABOVE_A_HEADER))
    for skip, escape in itertools.product(skips, ({}, {"csv_escape": '"'})):
        if (listing := open_input(reading | skip | escape)).size_of(file.name) != file.bytes:
            break
        if _reads_as(listing, file):
            return skip | escape
    return {}


def _reads_as(listing: Source, file: InputFile) -> bool:
    with suppress(InputError):
        return listing.only([file.name]).files == [file]
    return False


def adopt_parts(manifest: Manifest, layout: ShardLayout, shards: set[int], read: Callable[[str], bytes]) -> None:
    """Compute the footer metadata that format 1 files lack, and store it in the manifest. The files are unchanged."""
    for shard in sorted(shards.intersection(layout.shards)) if manifest.format < 2 else ():
        content = read(parts.part_name(shard))
        try:
            footer = parts.Footer.read(pa.BufferReader(content))
        except parts.DamagedPart:
            continue
        if footer.stamp is None and f"{manifest.prefix}row_index" in footer.schema.names:
            stamp = _stamp_from_rows(manifest, content, footer.schema, layout, shard)
            if stamp.first_row >= 0 or footer.sha256 not in manifest.adopted_parts:  # A copy has the same hash.
                manifest.adopted_parts[footer.sha256] = msgspec.to_builtins(stamp)


def with_adopted_stamp(footer: parts.Footer, manifest: Manifest) -> parts.Footer:
    if adopted := manifest.adopted_parts.get(footer.sha256):
        footer.stamp = msgspec.convert(adopted, parts.Stamp)
    return footer


def own_stamp(footer: parts.Footer, manifest: Manifest) -> parts.Stamp | None:
    """Return a file's footer metadata if the file belongs to this output, or else None.

    A format 1 file that `adopt_parts` has not seen gets empty metadata.
    """
    if (stamp := with_adopted_stamp(footer, manifest).stamp) is not None:
        return stamp if stamp.output == manifest.id and stamp.first_row >= 0 else None
    is_own = manifest.format < 2 and f"{manifest.prefix}row_index" in footer.schema.names
    return parts.Stamp(output=manifest.id, first_row=0, digests=[]) if is_own else None


def _stamp_from_rows(
    manifest: Manifest, content: bytes, schema: pa.Schema, layout: ShardLayout, shard: int
) -> parts.Stamp:
    """Rebuild a format 1 file's footer metadata. Wrong rows give `first_row=-1`, so that the shard runs again."""
    prefix, task, span = manifest.prefix, manifest.first.task, layout.span(shard)
    stamp = parts.Stamp(output=manifest.id, first_row=-1, digests=[])
    try:
        table = pa.concat_tables(parts.row_groups(pa.BufferReader(content)))
    except parts.DamagedPart:
        return stamp
    rows, samples = (table[prefix + name].to_pylist() for name in ("row_index", "sample_index"))
    counts = Counter(rows) if "params_column" in task else dict.fromkeys(span, task["sampling_params"].get("n", 1))
    if list(zip(rows, samples, strict=True)) == [(row, sample) for row in span for sample in range(counts[row] or 1)]:
        cells = conformed(table, parts.input_schema(schema, prefix))
        first_samples = take(cells, [line for line, sample in enumerate(samples) if sample == 0])
        stamp.first_row, stamp.summary = next(iter(span), 0), Summary.of_shard(table, prefix)
        stamp.digests = list(parts.row_digests(layout.files_of(shard), [first_samples]).values())
    return stamp
