"""A job's input files, compared with those that its output has seen."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
import pyarrow as pa

from ...params.errors import InputError
from ..sources.source import InputFile, Source
from .folder import START_OVER, OutputFolder
from .layout import Segment, ShardLayout
from .manifest import Manifest
from .moves import follow_moves
from .parts import part_name


class JobInput:
    """A job's input files, grouped into segments: the first run's files, and each append's.

    Each segment is opened on its own, so that its files keep the column types that they had in their run.

    An append or a retry opens an unchanged file only if that file has rows to run.
    """

    def __init__(self, listing: Source, *, append: bool, retry: bool) -> None:
        self.listing, self._append, self._trusts_versions = listing, append, append or retry
        self._sources: dict[tuple[str, ...], Source] = {}
        self._moved_from: dict[str, str] = {}

    def arrange(self, manifest: Manifest, folder: OutputFolder) -> list[str]:
        """Lay out the input's shards, with new files after the manifest's. Return any changes that forbid resuming."""
        present = self.listing.versions
        self.warnings: list[str] = []
        self.appended_from: list[int] = []
        self._doubtful: set[str] = set()
        self._moved_from = manifest.moved_from
        self.vanished: set[str] = set()
        """The input files that have disappeared since the last run that added rows."""
        if not manifest.input:
            self.layout = ShardLayout(manifest, self.open(present).files)
            self.seen_shards = range(0)
            return []
        follow_moves(manifest, self.listing, folder)
        self.vanished = {file.name for file in manifest.input if file.name in manifest.input_versions} - present.keys()
        known = manifest.input_versions if self._trusts_versions else {}
        self._doubtful = {name for name, version in present.items() if known.get(name) != version}
        self.appended_from = list(manifest.appended_from)
        files = self._with_lone_file_renamed(manifest.input)
        if self._append:
            files = self._without_abandoned(ShardLayout(manifest, files, self.appended_from), folder.finished_shards())
        self.layout = ShardLayout(manifest, files, self.appended_from)
        self.seen_shards = self.layout.shards
        """The shards that earlier runs had already laid out."""
        changes = list(self._changes())
        seen = {file.name for file in files}
        if (new := [name for name in present if name not in seen]) and not self._append:
            changes += [f"the input file {name} is new" for name in new]
        elif new and not changes:
            added = self.open(new).files
            self._warn_of_copies(files, added)
            self.appended_from.append(len(files))
            self.layout = ShardLayout(manifest, [*files, *added], self.appended_from)
        return changes

    def source(self, segment: Segment) -> Source:
        """Return a source of the segment's files that still exist."""
        return self.open(file.name for file in segment.files if file.name in self.listing.versions)

    def files_of(self, shard: int, skipped: Collection[str] = ()) -> dict[str, Sequence[int]]:
        """Return a shard's files with their rows, as the layout does, without those that are gone or `skipped`."""
        files = self.layout.files_of(shard).items()
        return {name: rows for name, rows in files if name in self.listing.versions and name not in skipped}

    def doubtful_shards(self) -> list[int]:
        """Return the shards with rows from an input file that may have been edited since an earlier run."""
        return self._shards_with(self._doubtful)

    def changed_shards(self) -> list[int]:
        """Return the shards with rows from an input file that may have been edited since this run opened it."""
        changed = (source for source in self._sources.values() if source.has_changed())
        return self._shards_with({name for source in changed for name in source.versions})

    def require_files(self, shard: int) -> None:
        if gone := [name for name in self.layout.files_of(shard) if name not in self.listing.versions]:
            first = self.layout.segment_of(shard).shards.start
            undo = f"delete {part_name(first)} and all later parts and append again, " * bool(first)
            raise InputError(
                f"the input file {gone[0]} is gone, and {part_name(shard)} must be made from it. "
                f"Put it back, {undo}or {START_OVER}"
            )

    def read(self, shards: Iterable[int], skipped: Collection[str] = ()) -> Iterator[Iterator[pa.Table]]:
        """Yield an iterator of input tables for each of the ascending `shards`. Consume each before the next.

        Files that are gone or `skipped` are left out.
        """
        for _, group in itertools.groupby(shards, lambda shard: self.layout.segment_of(shard).shards):
            of_segment = list(group)
            segment = self.layout.segment_of(of_segment[0])
            source = self.source(segment)
            shifts = _shifts(segment, source)
            spans = [_positions(self.files_of(shard, skipped), shifts) for shard in of_segment]
            yield from source.read_in_pieces(spans)

    def faults(self, shard: int) -> dict[int, str]:
        """Return the error of each unreadable row in a shard, by row_index. The shard's files must all exist."""
        segment = self.layout.segment_of(shard)
        if not (faults := (source := self.source(segment)).faults):
            return {}
        shifts = _shifts(segment, source)
        places = ((row, row - shifts[name]) for name, rows in self.files_of(shard).items() for row in rows)
        return {row: faults[position] for row, position in places if position in faults}

    def open(self, names: Iterable[str]) -> Source:
        """Return a source of the named files, which is scanned only once."""
        if (key := tuple(names)) not in self._sources:
            self._sources[key] = self.listing.only(key, self._moved_from)
        return self._sources[key]

    def _shards_with(self, names: set[str]) -> list[int]:
        touched = (each for each in self.layout.segments if any(file.name in names for file in each.files))
        shards = (shard for segment in touched for shard in segment.shards)
        return [shard for shard in shards if not names.isdisjoint(self.layout.files_of(shard))]

    def _with_lone_file_renamed(self, files: list[InputFile]) -> list[InputFile]:
        """Treat a single input file with a new name as the recorded one, so that any difference counts as an edit."""
        if self._append or len(files) != 1 or len(self.listing.versions) != 1 or files[0].name in self.listing.versions:
            return files
        return [msgspec.structs.replace(files[0], name=next(iter(self.listing.versions)))]

    def _without_abandoned(self, layout: ShardLayout, finished: set[int]) -> list[InputFile]:
        """Return the layout's files, cut before the first changed or deleted one that has no output rows yet.

        This lets a user fix or remove a broken file after a failed append.
        """
        files, present = layout.files, self.listing.versions
        for place in range(layout.files_before(max(finished, default=-1) + 1), len(files)):
            if (name := files[place].name) not in present or name in self._doubtful:
                if gone := [file.name for file in files[place:] if file.rows and file.name not in present]:
                    self.warnings.append(f"the input file {gone[0]} is gone, and the output has none of its rows")
                self.appended_from = [first for first in self.appended_from if first < place]
                return files[:place]
        return files

    def _changes(self) -> Iterator[str]:
        for segment in self.layout.segments:
            is_doubtful = any(file.name in self._doubtful for file in segment.files)
            now = {file.name: file for file in self.source(segment).files} if is_doubtful else {}
            for file in segment.files:
                if file.name not in self.listing.versions and not self._trusts_versions:
                    yield f"the input file {file.name} is gone"
                elif now.get(file.name, file) != file:
                    sizes = [f"{each.rows} rows in {each.bytes} bytes" for each in (file, now[file.name])]
                    how = "was edited" if sizes[0] == sizes[1] else "had {} and has {}".format(*sizes)
                    yield f"the input file {file.name} {how}"

    def _warn_of_copies(self, seen: list[InputFile], added: list[InputFile]) -> None:
        seen = [file for file in seen if file.name in self.listing.versions]
        names = {(file.bytes, file.tail_sha256): file.name for file in seen if file.rows and file.tail_sha256}
        copies = [(file.name, names[key]) for file in added if (key := (file.bytes, file.tail_sha256)) in names]
        for new, old in copies[:1]:
            self.warnings.append(f"the new input file {new} looks like a copy of {old}, whose rows the output has")


def _shifts(segment: Segment, source: Source) -> dict[str, int]:
    """Return, for each file, the offset from a row's position in `source` to its row_index."""
    starts = dict(zip((file.name for file in segment.files), segment.starts, strict=False))
    positions = itertools.accumulate((file.rows for file in source.files), initial=0)
    return {file.name: starts[file.name] - position for file, position in zip(source.files, positions, strict=False)}


def _positions(files: dict[str, Sequence[int]], shifts: dict[str, int]) -> Sequence[int]:
    ends = [rows[end] - shifts[name] for name, rows in files.items() for end in (0, -1)]
    if ends and ends[-1] + 1 - ends[0] == sum(map(len, files.values())):
        return range(ends[0], ends[-1] + 1)
    return [row - shifts[name] for name, rows in files.items() for row in rows]
