"""`rayform report` and `rayform export`, the commands that read a job's output. Neither needs a model or Ray."""

import json
import logging
import sys
from typing import Any

import click

from ..files.paths import without_secrets
from .printable import echo
from .verbosity import set_verbosity

logger = logging.getLogger("rayform")


@click.command()
@click.argument("output")
@click.option("--gold-column", metavar="COLUMN", help="A column of the input with the right answers.")
@click.option("--step", metavar="NAME", help="The step to report on, in a job with several.")
@click.option("--against", metavar="OUTPUT", help="An earlier run over the same rows to compare with.")
@click.option("--precision", type=float, metavar="SHARE", help="Find each scored label's threshold for this precision.")
@click.option("--recall", type=float, metavar="SHARE", help="Find each scored label's threshold for this recall.")
@click.option("--json", "as_json", is_flag=True, help="Print all the figures, as JSON.")
@click.option("--verbose", is_flag=True, help="Show tracebacks.")
def report(output: str, against: str | None, as_json: bool, verbose: bool, **options: Any) -> None:
    """Write _report.html into a job's output, and print the figures. It needs no model."""
    set_verbosity(verbose)
    from ..report import page, terminal
    from ..report.evaluation import Evaluation
    from ..report.output import Folder

    folder, old = Folder(output), None if against is None else Folder(against)
    evaluation = Evaluation(folder, against=old, use_tqdm=sys.stderr.isatty(), **options)
    for warning in evaluation.warnings():
        logger.warning("%s", warning)
    if as_json:  # Before the page is written, since the folder may be one that this user can only read.
        click.echo(json.dumps(evaluation.as_json(), indent=2))  # It is data, and JSON escapes control characters.
    else:
        echo(*terminal.lines(evaluation))
    echo(f"Report: {folder.write_report(page.render(evaluation))}", err=as_json)


@click.command()
@click.argument("output")
@click.argument("file")
@click.option("--columns", multiple=True, metavar="A,B.C", help="The columns or fields to write, in this order.")
@click.option("--partial", is_flag=True, help="Export the rows of a job that has not finished.")
@click.option("--verbose", is_flag=True, help="Show tracebacks.")
def export(output: str, file: str, columns: tuple[str, ...], partial: bool, verbose: bool) -> None:
    """Write a job's output as one .xlsx, .csv or .jsonl file with flat columns."""
    set_verbosity(verbose)
    from ..export.export import export as write

    rows = write(output, file, columns, partial=partial, use_tqdm=sys.stderr.isatty())
    echo(f"Wrote {rows:,} row{'s' * (rows != 1)} to {without_secrets(file)}")
