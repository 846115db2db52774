"""Which rows of which files each shard of an output holds. It follows from the manifest alone."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..sources.sampling import sample_positions
from ..sources.source import InputFile
from .manifest import Manifest


@dataclass(frozen=True)
class Segment:
    """The files of the first run, or those of one append. No shard has rows of two, so an append rewrites nothing."""

    files: list[InputFile]
    starts: list[int]
    """The row_index at which each file starts, and that at which the last ends."""
    rows: Sequence[int]
    """The row_index of each row that runs."""
    shards: range


class Layout:
    def __init__(self, manifest: Manifest, files: list[InputFile], appended_from: Sequence[int] = ()) -> None:
        """`appended_from` has the place in `files` of each append's first."""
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
        """With those that `limit` or `sample_rows` leave out."""

    @property
    def newest_shard(self) -> int:
        """The first of the last run that brought rows."""
        return max(segment.shards.start for segment in self.segments if segment.shards)

    def segment_of(self, shard: int) -> Segment:
        return self.segments[bisect.bisect_right(self.segments, shard, key=lambda segment: segment.shards.stop)]

    def span(self, shard: int) -> Sequence[int]:
        """The row_index of each of the shard's rows."""
        segment = self.segment_of(shard)
        start = (shard - segment.shards.start) * self._shard_rows
        return segment.rows[start : start + self._shard_rows]

    def files_of(self, shard: int) -> dict[str, Sequence[int]]:
        """The files that the shard's rows come from, each with its part of the span."""
        segment, span, files = self.segment_of(shard), self.span(shard), {}
        start = 0
        while start < len(span):
            file = bisect.bisect_right(segment.starts, span[start]) - 1
            stop = bisect.bisect_left(span, segment.starts[file + 1])
            files[segment.files[file].name] = span[start:stop]
            start = stop
        return files

    def files_before(self, shard: int) -> int:
        """How many of the first files it takes to make the shards before this one."""
        names = self.files_of(shard - 1) if shard - 1 in self.shards else None
        if not names:
            return len(self.files)
        return [file.name for file in self.files].index(list(names)[-1]) + 1


def _first_rows(manifest: Manifest, rows: int) -> Sequence[int]:
    if manifest.sample_rows is not None:
        return sample_positions(rows, manifest.sample_rows, manifest.first.task["sampling_params"].get("seed"))
    return range(rows if manifest.limit is None else min(manifest.limit, rows))
