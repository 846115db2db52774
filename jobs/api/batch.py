"""The batch job: Parquet, JSON Lines, CSV, text or image files in, typed Parquet out."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..runner.plan import Plan
from ..runner.settings import DEFAULT_SHARD_ROWS, Settings
from ..store.summary import Summary
from .lent_engines import on_engines_of

if TYPE_CHECKING:
    from ..runner.submit import SubmittedJob
    from .llm import LLM


class BatchJob:
    """Runs a model over every row of `input`, and writes the rows with their answers to the folder `output`.

    `input` is a file, a folder or a glob, and both may be URIs such as `s3://bucket/key`. `engine` holds the
    arguments of `LLM`. Each output file has `shard_rows` rows of the input, of which only the first `limit`, or a
    random `sample_rows`, are run. A job resumes its own output, and refuses another job's unless `overwrite` is set.
    `append` adds the input's new files to it, and `retry` runs its samples that are not valid again. The job fails
    unless the share `min_valid` of them is valid.

    `task` is `prompt` and `system`, or `messages_column`; and `image_columns`, `sampling_params`, `params_column`,
    `chat_template_kwargs`, `show_schema`, `output_prefix`, `source_column`, `chunk_tokens`, `chunk_overlap`,
    `merge_chunks`, `examples` and `calibrate`. `input_encoding`, `csv_delimiter`, `csv_skip_lines`, `csv_header` and
    `csv_quotes` say how files of text are read.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str],
        input: str | os.PathLike[str],
        output: str | os.PathLike[str],
        engine: Mapping[str, Any] | None = None,
        shard_rows: int = DEFAULT_SHARD_ROWS,
        limit: int | None = None,
        overwrite: bool = False,
        sample_rows: int | None = None,
        append: bool = False,
        retry: bool = False,
        min_valid: float | None = None,
        lora: str | os.PathLike[str] | None = None,
        **task: Any,
    ) -> None:
        places = {"model": model, "input": input, "output": output, "lora": lora}
        options = {"engine": engine, "shard_rows": shard_rows, "limit": limit, "overwrite": overwrite}
        reruns = {"sample_rows": sample_rows, "append": append, "retry": retry, "min_valid": min_valid}
        self._settings = Settings.from_arguments(places | options | reruns | task)

    def run(self, *, use_tqdm: bool = True, llm: "LLM | None" = None) -> Summary:
        """Runs the rows that the output lacks, here or on the cluster that RAY_ADDRESS names.

        With `llm`, which must have the job's model, they run on its engines, and those stay up.
        Bad arguments or input are an InputError. A job that fails is a RunError or an OSError, and can be resumed.
        """
        settings, client = (self._settings, None) if llm is None else on_engines_of(llm, self._settings)
        plan = Plan(settings)
        from ..runner.runner import run  # Ray takes seconds to load, and a mistake need not wait for that.

        return run(plan, use_tqdm=use_tqdm, client=client)

    def submit(self, address: str) -> "SubmittedJob":
        """Hands the job to the cluster whose dashboard is at `address`. It goes on without this process."""
        from ..runner.submit import submit

        return submit(self._settings, address)
