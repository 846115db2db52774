"""The batch job: files in, typed Parquet out."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from ...params.keywords import EngineArguments, list_keywords
from ..runner.plan import Plan
from ..runner.settings import JobArguments, Settings
from ..sources.options import ReadOptions
from ..steps.task import TaskConfig
from ..steps.task_list import Steps
from ..store.summary import Summary
from .lent_engines import on_engines_of, require_same_parsers

if TYPE_CHECKING:
    from ..runner.submit import SubmittedJob
    from .llm import LLM

logger = logging.getLogger("rayform")


class BatchJob:
    """A job that runs a model over every row of an input, and writes the rows with their answers as Parquet files.

    Running a job again resumes it. If the output folder belongs to another job, it is refused unless `overwrite` is
    set.

    Example:
        >>> job = BatchJob(model="HuggingFaceTB/SmolLM2-135M-Instruct", input="in.csv", output="out", prompt="{text}")
        >>> print(job.run())
    """

    @list_keywords(Settings, TaskConfig, ReadOptions)
    def __init__(
        self,
        *,
        model: str | os.PathLike[str] | None = None,
        input: str | os.PathLike[str],
        output: str | os.PathLike[str],
        engine: EngineArguments | Mapping[str, Any] | None = None,
        steps: Steps | None = None,
        **arguments: Unpack[JobArguments],
    ) -> None:
        """Describe a job. Nothing runs until `run` or `submit` is called.

        Args:
            model: A name on the Hugging Face Hub, or a folder. It may be left out if each step has its own.
            input: A file, a folder or a glob, local or at a URI such as `s3://bucket/key`.
            output: The folder for the Parquet files, local or at a URI.
            engine: The arguments of `LLM`, other than the model.
            steps: Several tasks by name, each a dict or a `Task`. The other task arguments are then their defaults.

        Raises:
            InputError: An argument is not valid.
        """
        named = {"model": model, "input": input, "output": output, "engine": engine, "steps": steps}
        self._settings = Settings.from_arguments({**named, **arguments})

    def run(self, *, use_tqdm: bool = True, llm: "LLM | None" = None) -> Summary:
        """Answer the rows that the output still lacks, locally or on the cluster that RAY_ADDRESS names.

        Args:
            use_tqdm: Whether to show progress.
            llm: A running `LLM` to reuse for the steps that have the same model. It keeps running afterwards.

        Returns:
            The summary of the whole output.

        Raises:
            InputError: The arguments, the input or the output cannot be used.
            RunError: The job failed, or too few rows are valid. It can be resumed or retried.
            StorageError: A file could not be read or written. The job can be resumed.

        Example:
            >>> summary = job.run(use_tqdm=False)
        """
        settings, clients = (self._settings, None) if llm is None else on_engines_of(llm, self._settings)
        plan = Plan(settings)
        if llm is not None:
            require_same_parsers(llm, [plan.tasks.tasks[name] for name in clients or ()])
        from ..runner.runner import run  # Ray takes seconds to import, so mistakes are reported first.

        summary = run(plan, use_tqdm=use_tqdm, client=clients)
        for warning in summary.warnings:
            logger.warning("%s", warning)
        return summary

    def submit(self, address: str) -> "SubmittedJob":
        """Submit the job to a Ray cluster, where it keeps running even if this process exits.

        Args:
            address: The URL of the cluster's dashboard.

        Returns:
            A handle with the job's status and logs.

        Raises:
            InputError: The address is not a URL, or a setting cannot be sent to a cluster.
            OSError: The dashboard cannot be reached, or denies access.

        Example:
            >>> submitted = job.submit("http://127.0.0.1:8265")
        """
        from ..runner.submit import submit

        return submit(self._settings, address)
