"""Maps each shard of an output to its input files and rows. The mapping depends only on the manifest."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..sources.sampling import sample_positions
from ..sources.source import InputFile
from .manifest import Manifest

LEAST_SHARD_ROWS, MOST_SHARD_ROWS = 2000, 10_000
ENOUGH_SHARDS = 200
SHARD_BYTES = 2 * 2**20
PARSED_SHARD_ROWS = 250
"""A shard is read whole before its first request, so the model would wait long for many documents that need parsing."""


def default_shard_rows(files: Sequence[InputFile]) -> int:
    """Choose the rows of a shard. Each shard has a fixed cost, so an input of many small rows gets larger ones."""
    rows, size = sum(file.rows for file in files), sum(file.bytes for file in files)
    wanted = min(rows // ENOUGH_SHARDS, rows * SHARD_BYTES // max(size, 1), MOST_SHARD_ROWS)
    return max(wanted - wanted % LEAST_SHARD_ROWS, LEAST_SHARD_ROWS)


@dataclass(frozen=True)
class Segment:
    """The input files of the first run or of one append. No shard spans two segments, so appends rewrite nothing."""

    files: list[InputFile]
    starts: list[int]
    """The row_index at which each file starts, followed by the one at which the last file ends."""
    rows: Sequence[int]
    """The row_index of each row that runs."""
    shards: range


class ShardLayout:
    """The division of a job's input rows into shards, each of which becomes one output file."""

    def __init__(self, manifest: Manifest, files: list[InputFile], appended_from: Sequence[int] = ()) -> None:
        """Divide `files` into shards. `appended_from` has the index in `files` of each append's first file."""
        self.files, self._shard_rows = files, manifest.shard_rows
        self.segments: list[Segment] = []
        first_row = first_shard = 0
        for first, stop in itertools.pairwise([0, *appended_from, len(files)]):
            starts = list(itertools.accumulate((file.rows for file in files[first:stop]), initial=first_row))
            rows = range(first_row, starts[-1]) if self.segments else _first_rows(manifest, starts[-1])
            # A first run with no rows still makes a file, which has the columns.
            count = max(-(-len(rows) // self._shard_rows), not self.segments)
            self.segments.append(Segment(files[first:stop], starts, rows, range(first_shard, first_shard + count)))
            first_row, first_shard = starts[-1], first_shard + count
        self.shards = range(first_shard)
        self.rows = sum(len(segment.rows) for segment in self.segments)
        self.input_rows = first_row
        """The number of input rows, including those that `limit` or `sample_rows` leave out."""

    @property
    def newest_shard(self) -> int:
        """The first shard of the latest run that added rows."""
        return max(segment.shards.start for segment in self.segments if segment.shards)

    def segment_of(self, shard: int) -> Segment:
        return self.segments[bisect.bisect_right(self.segments, shard, key=lambda segment: segment.shards.stop)]

    def span(self, shard: int) -> Sequence[int]:
        """Return the row_index of each of the shard's rows."""
        segment = self.segment_of(shard)
        start = (shard - segment.shards.start) * self._shard_rows
        return segment.rows[start : start + self._shard_rows]

    def files_of(self, shard: int) -> dict[str, Sequence[int]]:
        """Return the names of the files that a shard's rows come from, each with the row_index of its rows there."""
        segment, span, files = self.segment_of(shard), self.span(shard), {}
        start = 0
        while start < len(span):
            file = bisect.bisect_right(segment.starts, span[start]) - 1
            stop = bisect.bisect_left(span, segment.starts[file + 1])
            files[segment.files[file].name] = span[start:stop]
            start = stop
        return files

    def files_before(self, shard: int) -> int:
        """Return how many leading input files supply the rows of the shards before `shard`."""
        names = self.files_of(shard - 1) if shard - 1 in self.shards else None
        if not names:
            return len(self.files)
        return [file.name for file in self.files].index(list(names)[-1]) + 1


def _first_rows(manifest: Manifest, rows: int) -> Sequence[int]:
    if manifest.sample_rows is not None:
        return sample_positions(rows, manifest.sample_rows, manifest.first.task["sampling_params"].get("seed"))
    return range(rows if manifest.limit is None else min(manifest.limit, rows))
