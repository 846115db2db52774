"""Holds each part in a job's folder against the rows that it must have."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pyarrow as pa

from ...params.errors import InputError
from ..runner.plan import Plan
from ..runner.shard_writer import ShardWriter
from ..sources import tables as cells
from . import parts
from .folder import START_OVER
from .manifest import Provenance
from .parts import DamagedPart, Footer, Stamp, part_name, shard_of
from .summary import Summary

READERS = 16  # Each look at a remote file is a round trip.


class Audit:
    """The folder as it is now, from the parts' footers. It changes nothing there.

    A part whose loss costs only time is `damaged`. A file that may be somebody's work is an InputError that names it.
    """

    def __init__(self, plan: Plan, provenance: Provenance) -> None:
        self._plan, self._provenance = plan, provenance
        self.stamps: dict[int, Stamp] = {}
        """Those of the sound parts."""
        self.damaged: dict[int, str] = {}
        """What is wrong with each."""
        self.foreign: list[str] = []
        """Parquet files that are not rayform's."""
        self._unstamped: dict[int, Footer] = {}
        self._schemas: dict[int, pa.Schema] = {}
        self._distinct: dict[pa.Schema, pa.Schema] = {}
        names = plan.folder.parquet_files()
        with ThreadPoolExecutor(READERS) as threads:
            for name, footer in zip(names, threads.map(self._footer, names), strict=True):
                if (shard := shard_of(name)) is None or shard not in plan.shards:
                    self._check_stray(name, footer)
                elif isinstance(footer, DamagedPart):
                    self.damaged[shard] = str(footer)
                elif footer is not None:
                    self._check_part(shard, footer)
        self._require_one_schema()

    @property
    def missing(self) -> list[int]:
        return [shard for shard in self._plan.shards if shard not in self.stamps]

    @property
    def is_incomplete(self) -> bool:
        """Whether a shard of the earlier runs is known to have no sound part."""
        return any(shard not in self.stamps and shard not in self._unstamped for shard in self._plan.input.seen_shards)

    def summary(self) -> Summary:
        total = Summary()
        for shard in sorted(self.stamps):
            total.add(self.stamps[shard].summary)
        return total

    def writer(self, retry: int = 0) -> ShardWriter:
        """For parts like the sound ones."""
        return ShardWriter(self._plan, self._provenance.id, next(iter(self._schemas.values()), None), retry)

    def check_against_input(self, shards: Iterable[int]) -> None:
        """Reads the input's rows of these parts. Parts of format 1 are read too, to give the provenance stamps."""
        writer, job_input = self.writer(), self._plan.input
        checked = sorted([*(self.stamps.keys() & shards), *self._unstamped])
        for shard, rows in zip(checked, job_input.read(checked), strict=True):
            now = writer.digests(job_input.files_of(shard), rows)
            try:
                stamp = self.stamps.get(shard) or self._stamp_from_rows(shard, writer)
            except DamagedPart as damage:
                self.damaged[shard] = str(damage)
                del self._schemas[shard], self._unstamped[shard]
                continue
            for file, before in zip(job_input.layout.files_of(shard), stamp.digests, strict=True):
                if now.get(file, before) != before:
                    raise InputError(
                        f"the input file {file} was edited: it no longer has the rows that {part_name(shard)} in "
                        f"{self._plan.folder.name} was made from. Undo the edit, delete that part, or {START_OVER}"
                    )
            if footer := self._unstamped.pop(shard, None):
                self._provenance.adopted_parts[footer.sha256] = msgspec.to_builtins(stamp)
                self.stamps[shard] = stamp

    def _footer(self, name: str) -> Footer | DamagedPart | None:
        try:
            return with_adopted_stamp(self._plan.folder.footer(name), self._provenance)
        except DamagedPart as damage:
            return damage
        except FileNotFoundError:
            return None

    def _check_stray(self, name: str, footer: Footer | DamagedPart | None) -> None:
        is_copy = isinstance(footer, Footer) and footer.stamp is not None and footer.stamp.output == self._provenance.id
        if is_copy or shard_of(name) is not None:
            raise InputError(
                f"the output {self._plan.folder.name} holds {name}, which is none of this job's "
                f"{len(self._plan.shards):,} parts and would add rows to them; move it away"
            )
        self.foreign.append(name)

    def _check_part(self, shard: int, footer: Footer) -> None:
        stamp, span = footer.stamp, self._plan.layout.span(shard)
        if stamp is None and self._provenance.is_of_format_1:
            if f"{self._plan.settings.task.output_prefix}row_index" not in footer.schema.names:
                raise self._not_ours(shard, "has no row_index")
            self._unstamped[shard] = footer
        elif stamp is None or stamp.output != self._provenance.id:
            raise self._not_ours(shard, "was written by another " + ("program" if stamp is None else "job"))
        elif (stamp.first_row, stamp.summary.rows, stamp.summary.samples) != (_first(span), len(span), footer.samples):
            self.damaged[shard] = _other_rows(span)
            return
        else:
            self.stamps[shard] = stamp
        # A thousand parts would otherwise hold a thousand copies.
        footer.schema = self._schemas[shard] = self._distinct.setdefault(footer.schema, footer.schema)

    def _require_one_schema(self) -> None:
        for usual, _ in Counter(self._schemas.values()).most_common(1):
            for shard, schema in self._schemas.items():
                if schema != usual:
                    raise self._not_ours(shard, "has other columns than the other parts")

    def _stamp_from_rows(self, shard: int, writer: ShardWriter) -> Stamp:
        task, span = self._plan.settings.task, self._plan.layout.span(shard)
        table = parts.decode(self._plan.folder.content(part_name(shard)))
        rows, samples = (table[task.output_prefix + name].to_pylist() for name in ("row_index", "sample_index"))
        counts = Counter(rows) if task.params_column else dict.fromkeys(span, task.sampling_params.n)
        expected = [(row, sample) for row in span for sample in range(counts[row] or 1)]
        if list(zip(rows, samples, strict=True)) != expected:
            raise DamagedPart(_other_rows(span))
        first_samples = cells.take(table, [line for line, sample in enumerate(samples) if sample == 0])
        stamp = writer.stamp(shard, [first_samples])
        stamp.summary = Summary.of_shard(table, task.output_prefix)
        return stamp

    def _not_ours(self, shard: int, reason: str) -> InputError:
        return InputError(
            f"{part_name(shard)} in {self._plan.folder.name} {reason}; delete it to have its rows run again"
        )


def with_adopted_stamp(footer: Footer, provenance: Provenance) -> Footer:
    if adopted := provenance.adopted_parts.get(footer.sha256):
        footer.stamp = msgspec.convert(adopted, Stamp)
    return footer


def _first(span: Sequence[int]) -> int:
    return span[0] if span else 0


def _other_rows(span: Sequence[int]) -> str:
    return f"does not hold the rows {span[0]:,} to {span[-1]:,}" if span else "is not empty"
