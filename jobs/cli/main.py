"""The `rayform` command. It loads Arrow, Ray and transformers only once it needs them, so `--help` is instant."""

import itertools
import logging
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ...params.errors import InputError, RayformError, RunError
from ..runner.settings import Settings
from . import results
from .flags import job_arguments, job_flags
from .printable import echo
from .run_batch import RunBatchCommand
from .verbosity import set_verbosity

logger = logging.getLogger("rayform")

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

EXAMPLE = """\b
Example:
  rayform {command} --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --input reviews.parquet --output out/ \\
      --prompt "Is this review good or bad? {{text}}" --choice good --choice bad
"""


class JobCommand(click.Command):
    """A command that takes a job as a job file, as flags, or as a file whose settings the flags override."""

    def __init__(self, name: str, params: list[click.Parameter], **attributes: Any) -> None:
        self._flags = job_flags()
        job_file = click.Argument(["job_file"], type=click.Path(path_type=Path), required=False, metavar="[JOB.YAML]")
        verbose = click.Option(["--verbose"], is_flag=True, help="Show what Ray and transformers log, and tracebacks.")
        super().__init__(name, params=[job_file, *params, verbose, *self._flags], **attributes)

    def invoke(self, ctx: click.Context) -> None:
        values = dict(ctx.params)
        set_verbosity(values.pop("verbose"))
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
    echo(*first_rows(plan), "", *str(summary).split("\n"), f"Output: {plan.folder.name}")


@rayform.command(cls=JobCommand)
@click.option("--address", required=True, metavar="URL", help="The cluster's dashboard, such as http://127.0.0.1:8265.")
@click.option("--no-wait", is_flag=True, help="Print the job's id and return, instead of following its log.")
def submit(arguments: dict[str, Any], address: str, no_wait: bool) -> None:
    """Submit a job to a Ray cluster, where it keeps running without this machine."""
    settings = Settings.from_arguments(arguments)
    from ..runner import submit as jobs_api

    job = jobs_api.submit(settings, address)
    echo(job.id)
    logger.info("it goes on without this command; `ray job status`, `logs` and `stop` take that id and --address")
    if no_wait:
        return
    shown, ended = 0, False
    while not ended:
        time.sleep(jobs_api.POLL_SECONDS)
        ended, log = job.status().is_terminal(), job.logs()
        click.echo(log[shown:], nl=False, err=True)  # The command on the cluster has scrubbed it.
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
        echo(*line.split("\n"))


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        rayform.main(arguments, prog_name="rayform", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        echo(*error.format_message().split("\n"))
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
    echo(f"error: {' '.join(line.strip() for line in message.strip().splitlines())}", err=True)
    sys.exit(status)


rayform.add_command(RunBatchCommand(set_verbosity))
rayform.add_command(results.report)
rayform.add_command(results.export)
