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
    """Runs a model over every row of an input, and writes the rows with their answers to a folder of Parquet files.

    A job resumes its own output, and refuses that of another job unless `overwrite` is set.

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
        """Describe a job. An argument that is not valid is an InputError.

        Args:
            model: A name on the Hugging Face Hub, or a folder. It may be left out if each step has its own.
            input: A file, a folder or a glob, here or at a URI such as `s3://bucket/key`.
            output: The folder for the Parquet files, here or at a URI.
            engine: The arguments of `LLM`, other than the model.
            steps: Several tasks by name, each a dict or a `Task`. The other task arguments are then their defaults.
        """
        named = {"model": model, "input": input, "output": output, "engine": engine, "steps": steps}
        self._settings = Settings.from_arguments({**named, **arguments})

    def run(self, *, use_tqdm: bool = True, llm: "LLM | None" = None) -> Summary:
        """Run the rows that the output lacks, here or on the cluster that RAY_ADDRESS names.

        Args:
            use_tqdm: Whether to show progress.
            llm: A model that is up already. The steps that have its model run on it, and it stays up.

        Returns:
            The summary of the whole output.

        Raises:
            InputError: The arguments, the input or the output cannot be used.
            RunError: The job failed, or too few rows are valid. It can be resumed or retried.
            StorageError: A file could not be read or written. The job can be resumed.
        """
        settings, clients = (self._settings, None) if llm is None else on_engines_of(llm, self._settings)
        plan = Plan(settings)
        if llm is not None:
            require_same_parsers(llm, [plan.tasks.tasks[name] for name in clients or ()])
        from ..runner.runner import run  # Ray takes seconds to load, and a mistake need not wait for that.

        summary = run(plan, use_tqdm=use_tqdm, client=clients)
        for warning in summary.warnings:
            logger.warning("%s", warning)
        return summary

    def submit(self, address: str) -> "SubmittedJob":
        """Hand the job to a cluster, where it goes on without this process.

        Args:
            address: The cluster's dashboard, such as `http://127.0.0.1:8265`.

        Returns:
            A handle with the job's status and logs.
        """
        from ..runner.submit import submit

        return submit(self._settings, address)
