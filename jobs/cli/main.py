"""The `rayform` command. It loads Arrow, Ray and transformers only once it needs them, so `--help` is instant."""

import itertools
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ...params.errors import InputError, RayformError, RunError
from ..files.paths import scrubbed
from ..runner.settings import Settings
from .flags import job_arguments, job_flags
from .printable import printable
from .run_batch import RunBatchCommand

logger = logging.getLogger("rayform")

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}

EXAMPLE = """\b
Example:
  rayform {command} --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --input reviews.parquet --output out/ \\
      --prompt "Is this review good or bad? {{text}}" --choice good --choice bad
"""


class JobCommand(click.Command):
    """A command that takes a job, as a file, as flags, or as a file with flags over it."""

    def __init__(self, name: str, params: list[click.Parameter], **attributes: Any) -> None:
        self._flags = job_flags()
        job_file = click.Argument(["job_file"], type=click.Path(path_type=Path), required=False, metavar="[JOB.YAML]")
        verbose = click.Option(["--verbose"], is_flag=True, help="Show what Ray and transformers log, and tracebacks.")
        super().__init__(name, params=[job_file, *params, verbose, *self._flags], **attributes)

    def invoke(self, ctx: click.Context) -> None:
        values = dict(ctx.params)
        _set_verbosity(values.pop("verbose"))
        of_job = {flag.field: values.pop(flag.field) for flag in self._flags}
        assert self.callback is not None
        self.callback(job_arguments(values.pop("job_file"), self._flags, of_job), **values)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(EXAMPLE.format(command="submit --address URL" if self.name == "submit" else self.name))
        for title, options in itertools.groupby(self.params[1:], lambda option: getattr(option, "group", "Options")):
            with formatter.section(title):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])
        formatter.write_paragraph()
        formatter.write_text(
            "Each switch has a --no- form. Exit status: 0 finished, 1 failed, 2 bad arguments or input."
        )


@click.group(epilog=EXAMPLE.format(command="run"), context_settings={"max_content_width": 120})
@click.version_option(package_name="rayform")
def rayform() -> None:
    """Run a language model over the rows of a file, and get answers that fit a schema."""


@rayform.command(cls=JobCommand)
def run(arguments: dict[str, Any]) -> None:
    """Run a job here, or on the cluster that RAY_ADDRESS names. The same command resumes it."""
    from ..runner.plan import Plan
    from .preview import first_rows

    plan = Plan(Settings.from_arguments(arguments))
    from ..runner import runner

    summary = runner.run(plan, use_tqdm=True)
    for line in [*first_rows(plan), "", str(summary), f"Output: {plan.folder.name}"]:
        click.echo(line)


@rayform.command(cls=JobCommand)
@click.option("--address", required=True, metavar="URL", help="The cluster's dashboard, such as http://127.0.0.1:8265.")
@click.option("--no-wait", is_flag=True, help="Print the job's id and return, instead of following its log.")
def submit(arguments: dict[str, Any], address: str, no_wait: bool) -> None:
    """Hand a job to a Ray cluster, where it goes on without this machine."""
    settings = Settings.from_arguments(arguments)
    from ..runner import submit as jobs_api

    job = jobs_api.submit(settings, address)
    click.echo(job.id)
    logger.info("it goes on without this command; `ray job status`, `logs` and `stop` take that id and --address")
    if no_wait:
        return
    shown, ended = 0, False
    while not ended:
        time.sleep(jobs_api.POLL_SECONDS)
        ended, log = job.status().is_terminal(), job.logs()
        click.echo(log[shown:], nl=False, err=True)
        shown = len(log)
    if job.wait() == "STOPPED":
        raise RunError(f"the job {job.id} was stopped")


@rayform.command(cls=JobCommand)
def check(arguments: dict[str, Any]) -> None:
    """Show what a job would do, without weights or a cluster. It needs no --output."""
    from ..runner.plan import Plan

    with tempfile.TemporaryDirectory() as nowhere:
        plan = Plan(Settings.from_arguments(arguments | {"output": arguments.get("output") or nowhere}))
    from .check import report

    for line in report(plan):
        click.echo(line)


@rayform.command("report")
@click.argument("output")
@click.option("--gold-column", metavar="COLUMN", help="A column of the input with the right answers.")
@click.option("--json", "as_json", is_flag=True, help="Print all the figures, as JSON.")
@click.option("--verbose", is_flag=True, help="Show tracebacks.")
def write_report(output: str, gold_column: str | None, as_json: bool, verbose: bool) -> None:
    """Write _report.html into a job's output, and print the figures. It needs no model."""
    _set_verbosity(verbose)
    from ..report import page, terminal
    from ..report.figures import Figures
    from ..report.output import Output

    figures = Figures(Output(output), gold_column, use_tqdm=sys.stderr.isatty())
    for warning in figures.warnings():
        logger.warning("%s", printable(warning))
    for line in [json.dumps(figures.as_json(), indent=2)] if as_json else map(printable, terminal.lines(figures)):
        click.echo(line)  # Before the page is written, since the folder may be one that this user can only read.
    click.echo(f"Report: {figures.output.write_report(page.render(figures))}", err=as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        rayform.main(arguments, prog_name="rayform", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.UsageError as error:
        _exit(error.format_message(), BAD_INPUT)
    except click.Abort:
        _exit("interrupted", INTERRUPTED)
    except InputError as error:
        _exit(str(error), BAD_INPUT)
    except (RayformError, OSError, MemoryError) as error:
        _exit(str(error) or type(error).__name__, FAILED)
    except Exception as error:
        _exit(f"this is a bug in rayform: {type(error).__name__}: {error}; --verbose shows the traceback", FAILED)


def _exit(message: str, status: int) -> NoReturn:
    logger.debug("the traceback:", exc_info=True)
    click.echo(f"error: {' '.join(line.strip() for line in scrubbed(message).strip().splitlines())}", err=True)
    sys.exit(status)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # It writes around a progress bar.

        tqdm.write("warning: " * (record.levelno >= logging.WARNING) + scrubbed(self.format(record)), sys.stderr)


def _set_verbosity(verbose: bool) -> None:
    logger.handlers = [_Terminal()]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    if not verbose:
        for name, value in QUIET_ENVIRONMENT.items():
            os.environ.setdefault(name, value)


rayform.add_command(RunBatchCommand(_set_verbosity))
