"""A job's output from the start of a run to its `_SUCCESS`. A crash at any step leaves it true to its manifest."""

import logging

from ..outputs.parts import part_name
from ..outputs.summary import Summary
from ..spec.manifest import Provenance
from .audit import Audit
from .plan import Plan
from .shard_writer import ShardWriter

logger = logging.getLogger("rayform")


class JobOutput:
    """The job must own its folder. Until `begin`, nothing changes there but that an untrue `_SUCCESS` goes."""

    def __init__(self, plan: Plan) -> None:
        earlier = plan.earlier_runs()
        self.plan = plan
        self.provenance = earlier or Provenance.new()
        self.missing = list(plan.shards)
        """The shards that have no sound part."""
        self.summary = Summary()
        """Of the others."""
        self.writer = ShardWriter(plan, self.provenance.id, None)
        if earlier is not None:
            self._take_stock(against_input=True)
            self.provenance.is_of_format_1 = False

    def begin(self) -> None:
        self._clear_missing()
        self.plan.folder.write_manifest(self.plan.manifest, self.provenance)

    def check(self) -> None:
        """Once the missing shards have run. Those whose parts have come to harm since are missing again."""
        audit = self._take_stock(against_input=self.plan.source.has_changed())
        if gone := [shard for shard in self.missing if shard not in audit.damaged]:
            logger.warning("%s%s went missing while the job ran", part_name(gone[0]), _and_others(len(gone)))
        if audit.foreign:
            logger.warning("readers of the output will also read %s, which rayform did not write", audit.foreign[0])
        self._clear_missing()

    def finish(self) -> None:
        """A job that falls short is a RuntimeError."""
        folder, summary = self.plan.folder, self.summary
        if self.missing:
            raise RuntimeError(
                f"{part_name(self.missing[0])} in {folder.name} was deleted or damaged each time that it was written; "
                "stop what does that, and run the job again"
            )
        if summary.samples and not summary.valid:
            folder.mark_unfinished()
            outcome = "every row failed" if summary.failed == summary.samples else "no row is valid"
            raise RuntimeError(f"{outcome}, most often with: {next(iter(summary.causes))}")
        folder.mark_finished()

    def _take_stock(self, *, against_input: bool) -> Audit:
        try:
            audit = Audit(self.plan, self.provenance)
        except ValueError:
            self.plan.folder.mark_unfinished()
            raise
        try:
            if against_input:
                audit.check_against_input()
        finally:
            if audit.is_incomplete:
                self.plan.folder.mark_unfinished()
        for shard, damage in sorted(audit.damaged.items()):
            logger.warning("%s %s, so its rows are run again", part_name(shard), damage)
        self.missing, self.summary, self.writer = audit.missing, audit.summary(), audit.writer()
        return audit

    def _clear_missing(self) -> None:
        if self.missing:
            folder = self.plan.folder
            folder.mark_unfinished()
            folder.delete_parts(folder.finished_shards() - set(self.plan.shards).difference(self.missing))


def _and_others(count: int) -> str:
    return f" (and {count - 1:,} more)" if count > 1 else ""
