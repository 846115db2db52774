"""Chooses the steps that a report covers, and gathers their figures and those of the whole output."""

from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from ...params.errors import InputError
from ...params.spelling import require_known
from .answers import Answers
from .figures import Figures
from .output import Output


class Evaluation:
    """All the figures of a report: those of each reported step, and the output's row counts."""

    def __init__(
        self,
        output: Output,
        *,
        gold_column: str | None = None,
        step: str | None = None,
        against: Output | None = None,
        precision: float | None = None,
        recall: float | None = None,
        use_tqdm: bool = False,
    ) -> None:
        self.output, self.job, self._against = output, output.job, against
        goals = [
            (metric, share) for metric, share in (("precision", precision), ("recall", recall)) if share is not None
        ]
        for metric, share in goals:
            if not 0 < share <= 1:
                raise InputError(f"{metric} must be above 0 and at most 1, such as 0.95, got {share!r}")
        require_known("step", [] if step is None else [step], self.job.steps)
        names = _steps_with_columns(output) if step is None else [step]
        if len(names) > 1 and gold_column is not None:
            raise InputError(f"set step (--step) to the one that {gold_column!r} is for: {', '.join(names)}")
        olds = {name: _counterpart(against, name, is_only=len(names) == 1) if against else None for name in names}
        if against is not None and not any(olds.values()):
            raise InputError(f"{against.name} has no step named {names[0]!r}; it has {', '.join(against.job.steps)}")
        total = self.job.rows * len(names)
        with tqdm(total=total, unit=" rows", unit_scale=True, delay=1, leave=False, disable=not use_tqdm) as bar:
            self.steps = {
                name: Figures(Answers(output, name), gold_column, olds[name], goals, bar.update) for name in names
            }
        self.only = self.steps[names[0]] if len(names) == 1 else None
        """The figures of the reported step if there is exactly one, else None."""
        self.rows, self.valid = self._count()

    @property
    def is_finished(self) -> bool:
        return self.output.has_success and self.rows >= self.job.rows

    def warnings(self) -> Iterator[str]:
        """Yield warnings about anything that makes the answers or the report's figures unreliable."""
        if self.rows < self.job.rows:
            yield f"The job is not finished: these figures are of {self.rows:,} of its {self.job.rows:,} rows."
        elif not self.output.has_success:
            yield "The output has all its rows but no _SUCCESS: too few are valid, or the job did not reach its end."
        for output in filter(None, (self.output, self._against)):
            for part, damage in list(output.left_out.items())[:1]:
                more = f", as are {len(output.left_out) - 1:,} more" if len(output.left_out) > 1 else ""
                where = "" if output is self.output else f" in {output.name}"
                yield f"{part}{where} {damage} and is left out{more}."
        for name, figures in self.steps.items():
            yield from (warning if self.only else f"{name}: {warning}" for warning in figures.warnings())

    def as_json(self) -> dict[str, Any]:
        if self.only is not None:
            figures = self.only.as_json()
        else:
            steps = {name: each.as_json() for name, each in self.steps.items()}
            figures = {"rows": self.rows, "valid": self.valid, "steps": steps}
        return figures | {"finished": self.is_finished, "warnings": list(self.warnings())}

    def _count(self) -> tuple[int, int]:
        """Return the number of finished rows, and of those that are valid in every step."""
        if self.only is not None and not self.job.has_named_steps:
            return self.only.outcomes.rows, self.only.outcomes.valid
        rows = valid = 0
        for _, batch in self.output.batches([self.job.prefix + "valid"]):
            rows, valid = rows + len(batch), valid + batch[0].true_count
        return rows, valid


def _steps_with_columns(output: Output) -> list[str]:
    return [name for name in output.job.steps if output.job.column_of(name) == name]


def _counterpart(old: Output, name: str, *, is_only: bool) -> Answers | None:
    """Return the old run's answers to compare step `name` with: its step of that name, or else None.

    If each run has only one step to report, the two are matched whatever their names.
    """
    names = _steps_with_columns(old)
    if name not in old.job.steps and not (is_only and len(names) == 1):
        return None
    return Answers(old, name if name in old.job.steps else names[0])
