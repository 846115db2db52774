"""Checks that each file of an output has its expected rows."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pyarrow as pa

from ...params.errors import InputError
from .folder import START_OVER, OutputFolder
from .inputs import JobInput
from .manifest import Manifest
from .migrations import with_adopted_stamp
from .parts import DamagedPart, Footer, Stamp, interim_of, part_name, row_groups, shard_of
from .summary import Summary
from .writer import PartWriter

READERS = 16  # Each look at a remote file is a round trip.


class Audit:
    """A read-only check of an output folder's files against its manifest, using their Parquet footers.

    A file that can simply be computed again is listed in `damaged`. A file that may be someone else's work raises an
    InputError that names it.
    """

    def __init__(self, folder: OutputFolder, manifest: Manifest, job_input: JobInput) -> None:
        self._folder, self._manifest, self._input, self._layout = folder, manifest, job_input, job_input.layout
        self.stamps: dict[int, Stamp] = {}
        """The footer metadata of each shard whose file is intact."""
        self.interim: dict[str, Stamp] = {}
        """The footer metadata of the intact files that hold rows between two stages, by file name."""
        self.damaged: dict[int, str] = {}
        """A description of the damage, for each shard whose file is corrupt or has the wrong rows."""
        self.foreign: list[str] = []
        """The names of the Parquet files in the folder that this job did not write."""
        self._schemas: dict[int, pa.Schema] = {}
        self._distinct: dict[pa.Schema, pa.Schema] = {}
        names = [*folder.parquet_files(), *folder.interim_files()]
        with ThreadPoolExecutor(READERS) as threads:
            for name, footer in zip(names, threads.map(self._footer, names), strict=True):
                if place := interim_of(name):
                    if isinstance(footer, Footer) and (stamp := self._own_stamp(place[0], footer)):
                        self.interim[name] = stamp
                elif (shard := shard_of(name)) is None or shard not in self._layout.shards:
                    self._check_stray(name, footer)
                elif isinstance(footer, DamagedPart):
                    self.damaged[shard] = str(footer)
                elif footer is not None:
                    self._check_part(shard, footer)
        self._require_one_schema()
        self.writer = PartWriter(folder, manifest, job_input, next(iter(self._schemas.values()), None))
        """A writer of output files with the same schema as the intact ones."""

    @property
    def missing(self) -> list[int]:
        return [shard for shard in self._layout.shards if shard not in self.stamps]

    def summary(self, first_shard: int = 0) -> Summary:
        total = Summary()
        for shard in sorted(shard for shard in self.stamps if shard >= first_shard):
            total.add(self.stamps[shard].summary)
        return total

    def _own_stamp(self, shard: int, footer: Footer) -> Stamp | None:
        """Return a file's footer metadata if it matches this output and this shard's rows, or else None."""
        if (stamp := footer.stamp) is None or stamp.output != self._manifest.id or shard not in self._layout.shards:
            return None
        span = self._layout.span(shard)
        expected = next(iter(span), 0), len(span), footer.samples
        return stamp if (stamp.first_row, stamp.summary.rows, stamp.summary.samples) == expected else None

    def check_against_input(self, shards: Iterable[int]) -> None:
        """Check that the input still has the rows that these shards' files were made from."""
        interim = {name: place[0] for name in self.interim if (place := interim_of(name))}
        checked, opaque = sorted({*self.stamps, *interim.values()}.intersection(shards)), self.writer.opaque
        schemas = {
            shard: stamp.digest_schema(self._schemas[shard], self._manifest.prefix)
            for shard, stamp in self.stamps.items()
            if stamp.hashed_as
        }
        digests = {
            shard: self.writer.digests(shard, rows, opaque, schemas.get(shard))
            for shard, rows in zip(checked, self._input.read(checked, opaque), strict=True)
        }

        def edited(shard: int, stamp: Stamp) -> list[str]:
            pairs = zip(self._layout.files_of(shard), stamp.digests, strict=True)
            return [file for file, before in pairs if digests.get(shard, {}).get(file, before) != before]

        for shard in (shard for shard in checked if shard in self.stamps):
            for file in edited(shard, self.stamps[shard]):
                raise InputError(
                    f"the input file {file} was edited: it no longer has the rows that {part_name(shard)} in "
                    f"{self._folder.name} was made from. Undo the edit, delete that part, or {START_OVER}. "
                    + self._folder.reuse_advice
                )
        self.interim = {name: stamp for name, stamp in self.interim.items() if not edited(interim[name], stamp)}

    def check_pages(self) -> None:
        """Read the intact files in full, and mark those whose page checksums fail as damaged."""

        def damage(shard: int) -> str | None:
            try:
                with self._folder.open(part_name(shard)) as file:
                    deque(row_groups(file), maxlen=0)
            except (DamagedPart, FileNotFoundError) as error:
                return str(error)
            return None

        for shard in list(self.stamps):
            if cause := damage(shard):
                self.damaged[shard] = cause
                del self.stamps[shard]

    def _footer(self, name: str) -> Footer | DamagedPart | None:
        try:
            return with_adopted_stamp(self._folder.footer(name), self._manifest)
        except DamagedPart as damage:
            return damage
        except FileNotFoundError:
            return None

    def _check_stray(self, name: str, footer: Footer | DamagedPart | None) -> None:
        is_copy = isinstance(footer, Footer) and footer.stamp is not None and footer.stamp.output == self._manifest.id
        if is_copy or shard_of(name) is not None:
            raise InputError(
                f"the output {self._folder.name} holds {name}, which is none of this job's "
                f"{len(self._layout.shards):,} parts and would add rows to them; move it away"
            )
        self.foreign.append(name)

    def _check_part(self, shard: int, footer: Footer) -> None:
        if footer.stamp is None or footer.stamp.output != self._manifest.id:
            raise self._not_ours(shard, "was written by another " + ("program" if footer.stamp is None else "job"))
        if (stamp := self._own_stamp(shard, footer)) is None or stamp.done:
            self.damaged[shard] = _other_rows(self._layout.span(shard))
            return
        self.stamps[shard] = msgspec.structs.replace(stamp, hidden={}, retried=None)  # These grow with the rows.
        # A thousand parts would otherwise hold a thousand copies.
        footer.schema = self._schemas[shard] = self._distinct.setdefault(footer.schema, footer.schema)

    def _require_one_schema(self) -> None:
        for usual, _ in Counter(self._schemas.values()).most_common(1):
            for shard, schema in self._schemas.items():
                if schema != usual:
                    raise self._not_ours(shard, "has other columns than the other parts")

    def _not_ours(self, shard: int, reason: str) -> InputError:
        return InputError(f"{part_name(shard)} in {self._folder.name} {reason}; delete it to have its rows run again")


def _other_rows(span: Sequence[int]) -> str:
    return f"does not hold the rows {span[0]:,} to {span[-1]:,}" if span else "is not empty"
