"""`rayform.report`: the report of an output folder, or of a table that `map_table` returned."""

import os
from typing import Any

import pandas as pd

from ..report.evaluation import Evaluation
from ..report.output import Folder, Output, Table
from ..report.report import Report
from .frames import frame_of


def report(
    frame_or_output: Any,
    gold_column: str | None = None,
    *,
    step: str | None = None,
    against: Any = None,
    precision: float | None = None,
    recall: float | None = None,
    output_prefix: str | None = None,
) -> Report:
    """Evaluate a run's answers. This needs no model and writes no file.

    Args:
        frame_or_output: A table that `map_table` returned, or the path or URI of a job's output folder.
        gold_column: The column with the right answers.
        step: The step to report on. With a gold column, a run with several steps needs it.
        against: An earlier run over the same rows to compare with, as a table or an output folder.
        precision: Find the threshold at which each scored label reaches this precision.
        recall: Find the threshold at which each scored label reaches this recall.
        output_prefix: The prefix of the answers' columns, for a table that holds several sets of them.

    Returns:
        A mapping with the keys of `rayform report --json`, which a notebook displays as the report's page.

    Raises:
        InputError: The output cannot be read, or an argument does not fit it.

    Example:
        >>> rayform.report("out", gold_column="label")
    """
    output = _output(frame_or_output, output_prefix)
    old = None if against is None else _output(against, output_prefix)
    return Report(
        Evaluation(output, gold_column=gold_column, step=step, against=old, precision=precision, recall=recall)
    )


def _output(given: Any, prefix: str | None) -> Output:
    if isinstance(given, str | os.PathLike):
        return Folder(os.fspath(given))
    if isinstance(given, pd.DataFrame):
        given = given.apply(lambda column: column.map(_with_dicts) if column.dtype == object else column)
    return Table(frame_of(given).rows, prefix)


def _with_dicts(cell: Any) -> Any:
    """Convert the lists of pairs that `pd.read_parquet` makes of maps into dicts, whose type Arrow can infer."""
    if isinstance(cell, list) and cell and all(isinstance(item, tuple) and len(item) == 2 for item in cell):
        cell = dict(cell)
    return {key: _with_dicts(item) for key, item in cell.items()} if isinstance(cell, dict) else cell
