"""Finds the input files that were only moved or renamed since the output was made from them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import pyarrow as pa

from ..sources.source import InputFile, Source
from ..steps.stored_types import conformed
from .folder import OutputFolder
from .layout import ShardLayout
from .manifest import Manifest
from .migrations import adopt_parts, with_adopted_stamp
from .parts import DamagedPart, Stamp, part_name, row_digests


def follow_moves(manifest: Manifest, listing: Source, folder: OutputFolder) -> None:
    """Update the manifest with the new names of moved input files, matching them by the digests in output footers."""
    files, present = manifest.input, listing.versions
    gone = {file.name: file for file in files if file.name not in present or listing.size_of(file.name) != file.bytes}
    sizes, seen = {file.bytes for file in gone.values() if file.rows}, {file.name for file in files}
    if not (new := [name for name in present if name not in seen and listing.size_of(name) in sizes]):
        return
    layout, finished = ShardLayout(manifest, files, manifest.appended_from), folder.finished_shards()
    adopt_parts(manifest, layout, finished, folder.content)
    sizes = set(map(listing.size_of, new))
    recorded = _Recorded(manifest, layout, folder, {name for name, file in gone.items() if file.bytes in sizes})
    alike: defaultdict[tuple[int, str], list[InputFile]] = defaultdict(list)
    for name, stretches in recorded.stretches.items():
        alike[gone[name].bytes, gone[name].tail_sha256 or stretches[0].digest].append(gone[name])
    moves: dict[str, str] = {}
    for name, digest in zip(new, listing.quick_digests(new), strict=True):
        candidates = alike[listing.size_of(name), digest]
        for file in candidates:
            origin = manifest.moved_from.get(file.name, file.name)
            if not file.tail_sha256 or recorded.has_rows_of(file, listing.only([name], {name: origin})):
                candidates.remove(file)
                moves[file.name] = name
                if file.tail_sha256:  # The digest of any other file does not depend on its name.
                    manifest.moved_from[name] = origin
                manifest.moved_from.pop(file.name, None)
                break
    manifest.input = [msgspec.structs.replace(file, name=moves.get(file.name, file.name)) for file in files]


class _HashedRows(msgspec.Struct):
    """The rows of one input file that one output file holds, with their digest."""

    rows: Sequence[int]
    digest: str
    schema: pa.Schema


class _Recorded:
    def __init__(self, manifest: Manifest, layout: ShardLayout, folder: OutputFolder, names: set[str]) -> None:
        self.stretches: defaultdict[str, list[_HashedRows]] = defaultdict(list)
        starts = dict(zip((file.name for file in layout.files), _starts(layout), strict=False))
        for shard in (shard for shard in layout.shards if not names.isdisjoint(layout.files_of(shard))):
            with suppress(DamagedPart, FileNotFoundError):
                footer = with_adopted_stamp(folder.footer(part_name(shard)), manifest)
                if (stamp := footer.stamp) and _is_of(stamp, manifest, layout, shard):
                    schema = stamp.digest_schema(footer.schema, manifest.prefix)
                    for (name, rows), digest in zip(layout.files_of(shard).items(), stamp.digests, strict=True):
                        if name in names:
                            positions = _shifted(rows, starts[name])
                            self.stretches[name].append(_HashedRows(positions, digest, schema))

    def has_rows_of(self, file: InputFile, source: Source) -> bool:
        stretches = self.stretches[file.name]
        if source.rows != file.rows:
            return False
        for stretch, tables in zip(stretches, source.read_in_pieces(each.rows for each in stretches), strict=True):
            try:
                digests = row_digests({"": stretch.rows}, (conformed(table, stretch.schema) for table in tables))
            except ValueError:
                return False
            if digests[""] != stretch.digest:
                return False
        return True


def _is_of(stamp: Stamp, manifest: Manifest, layout: ShardLayout, shard: int) -> bool:
    return (stamp.output, stamp.first_row) == (manifest.id, layout.span(shard)[0])


def _starts(layout: ShardLayout) -> Iterator[int]:
    return itertools.accumulate((file.rows for file in layout.files), initial=0)


def _shifted(rows: Sequence[int], start: int) -> Sequence[int]:
    return range(rows.start - start, rows.stop - start) if isinstance(rows, range) else [row - start for row in rows]
