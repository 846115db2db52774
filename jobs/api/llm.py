"""`LLM`: vLLM's offline interface, served by replicas on Ray."""

import contextlib
import copy
import functools
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import msgspec
from tqdm.auto import tqdm

from ...actors.engine.pooling.recipe import Recipe, read_recipe
from ...cluster.client import Client
from ...cluster.deployment import Deployment, with_absolute_paths
from ...cluster.runtime import connection
from ...params import checks, media
from ...params.config import EngineConfig
from ...params.engine_args import EngineArgs
from ...params.errors import InputError
from ...params.instructions import with_label_descriptions
from ...params.keywords import EngineArguments, list_keywords
from ...params.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    Stats,
)
from ...params.requests import Request
from ...params.sampling import SamplingParams
from ...params.structured import ConstraintError
from ...params.wire import BAD_CONSTRAINT
from ..media.requests import with_images
from ..steps.task import TaskArguments, TaskConfig
from ..steps.task_list import Steps, TaskList, read_tasks_for
from .llm_adapters import AdaptersForm, SharedAdapters, read_lora_requests
from .llm_arguments import (
    Conversation,
    GivenPrompts,
    ParamsForm,
    PromptForm,
    read_conversations,
    read_params,
    read_prompts,
    refuse_unsupported,
)
from .llm_pooling import PoolingCall, PoolingForm, Prompts

if TYPE_CHECKING:
    from ray.data import Dataset

    from ...actors.engine.models.checkpoint import Checkpoint

logger = logging.getLogger("rayform")

_UNSEEN = object()
"""Stands for the model's chat template until `get_tokenizer` is called. Before that, nobody can have changed it."""

TableT = TypeVar("TableT")


class LLM:
    """A running model with vLLM's offline interface. It is thread-safe.

    The arguments are vLLM's, plus `replicas`, `cpus_per_replica` and `device`. The model runs on the Ray that is
    already initialized or that RAY_ADDRESS names, or else on a private local Ray. The constructor returns once the
    minimum number of replicas is ready.

    Example:
        >>> with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        ...     print(llm.generate("The capital of France is")[0].outputs[0].text)
    """

    @list_keywords(EngineConfig)
    def __init__(self, model: str | os.PathLike[str], **engine_arguments: Unpack[EngineArguments]) -> None:
        """Start the model. vLLM's other arguments are accepted where they cannot change a result.

        Args:
            model: A name on the Hugging Face Hub, or a folder.

        Raises:
            InputError: An argument is not valid, or the model is not supported.
            RunError: No replica could start.
        """
        config = EngineConfig.from_arguments(model, **engine_arguments)
        self._config = config = with_absolute_paths(config)
        self._own_template: object = _UNSEEN
        if not (config.replica_range[0] and connection.is_local()):
            _ = self._checkpoint  # Check the model now, since a worker may take minutes to start.
        self._deployment = Deployment(config)
        self._adapters = SharedAdapters(self._deployment.client)
        self._lock = threading.Lock()
        self._requests_made = 0

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Start the model that `engine_args` describes, as the constructor does with the same arguments."""
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptForm | Iterable[PromptForm],
        sampling_params: ParamsForm = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: AdaptersForm = None,
        priority: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Generate a completion of each prompt. A request that fails is logged and has `finish_reason="error"`.

        Args:
            prompts: One or many, each a text, a list of token ids, a `TextPrompt` or a `TokensPrompt`.
            sampling_params: One `SamplingParams`, or one for each prompt. None means the model's defaults.
            use_tqdm: Whether to show a progress bar, or a function that makes one.
            lora_request: One `LoRARequest`, or one for each prompt. It needs `enable_lora`.
            priority: Must be None.
            tokenization_kwargs: `add_special_tokens` and `truncate_prompt_tokens`.
            mm_processor_kwargs: Options for the model's image processor.

        Returns:
            One output for each prompt, in the prompts' order.

        Raises:
            InputError: An argument is not valid, or every request failed.
            RunError: The replicas failed or were shut down.

        Example:
            >>> llm.generate(["Roses are"], SamplingParams(max_tokens=8))[0].outputs[0].text
        """
        refuse_unsupported(priority=priority)
        tokenization = dict(tokenization_kwargs or {})
        add_special_tokens = checks.flag("add_special_tokens", tokenization.pop("add_special_tokens", True))
        given = read_prompts(prompts, add_special_tokens, media.processor_options(mm_processor_kwargs))
        return self._answer(self._run(given, sampling_params, lora_request, tokenization), len(given.prompts), use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: ParamsForm = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: AdaptersForm = None,
        priority: None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Generate the assistant's reply to each conversation, using the model's chat template.

        A request that fails is logged and has `finish_reason="error"`.

        Args:
            messages: One conversation or many, each a list of dicts with `role` and `content`.
            sampling_params: One `SamplingParams`, or one for each conversation. None means the model's defaults.
            use_tqdm: Whether to show a progress bar, or a function that makes one.
            lora_request: One `LoRARequest`, or one for each conversation. It needs `enable_lora`.
            priority: Must be None.
            chat_template: A Jinja template to use in place of the model's.
            chat_template_content_format: "auto" or "string", or "openai" if there are images. It has no effect.
            add_generation_prompt: Whether to end the prompt with the start of an assistant message.
            continue_final_message: Continue the last message instead of starting a new one.
            tools: Tool definitions to pass to the chat template.
            chat_template_kwargs: More variables for the chat template, such as `enable_thinking`.
            tokenization_kwargs: `truncate_prompt_tokens`.
            mm_processor_kwargs: Options for the model's image processor.

        Returns:
            One output for each conversation, in order.

        Raises:
            InputError: An argument is not valid, or every request failed.
            RunError: The replicas failed or were shut down.

        Example:
            >>> llm.chat([{"role": "user", "content": "Name a fruit."}])[0].outputs[0].text
        """
        refuse_unsupported(priority=priority)
        arguments = {
            "chat_template": chat_template,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        arguments = {name: value for name, value in arguments.items() if value is not None}
        arguments = self._with_set_template(arguments | dict(chat_template_kwargs or {}))
        given = read_conversations(messages, arguments, media.processor_options(mm_processor_kwargs))
        formats = ("auto", "string", "openai") if given.images else ("auto", "string")  # Only images come as parts.
        checks.one_of("chat_template_content_format", chat_template_content_format, formats)
        tokenization = dict(tokenization_kwargs or {})
        checks.one_of("add_special_tokens in a chat", tokenization.pop("add_special_tokens", False), (False,))
        return self._answer(self._run(given, sampling_params, lora_request, tokenization), len(given.prompts), use_tqdm)

    def stream(
        self,
        prompts: PromptForm | Iterable[PromptForm],
        sampling_params: ParamsForm = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: AdaptersForm = None,
    ) -> Generator[RequestOutput, None, None]:
        """Generate completions, and yield outputs as tokens arrive. Closing the generator cancels the requests.

        Args:
            prompts: One or many, as for `generate`.
            sampling_params: As for `generate`. Its `output_kind` chooses between new text and all text so far.
            mm_processor_kwargs: Options for the model's image processor.
            lora_request: One `LoRARequest`, or one for each prompt. It needs `enable_lora`.

        Returns:
            A generator of outputs. Each `request_id` is the position of the output's prompt, as a string.

        Raises:
            InputError: An argument is not valid.
            RunError: The replicas failed or were shut down.

        Example:
            >>> for output in llm.stream("Once upon a time"):
            ...     print(output.outputs[0].text)
        """
        given = read_prompts(prompts, True, media.processor_options(mm_processor_kwargs))
        return self._run(given, sampling_params, lora_request, {}, stream=True)

    def embed(
        self,
        prompts: Prompts,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingForm = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each prompt with an embedding model. A request that fails is logged and has an `error`.

        Args:
            prompts: One or many, each a text or a list of token ids.
            truncate_prompt_tokens: Keep only this many tokens from the start of a text, or with -1 as many as the
                model takes. Without it, a text that is too long fails.
            use_tqdm: Whether to show a progress bar, or a function that makes one.
            pooling_params: One `PoolingParams`, or one for each prompt.
            lora_request: Must be None.
            tokenization_kwargs: `add_special_tokens`, `truncate_prompt_tokens`, or `truncation` and `max_length`.

        Returns:
            One output for each prompt, in order, with the vector in `outputs.embedding`.

        Raises:
            InputError: An argument is not valid, or every request failed.

        Example:
            >>> vector = llm.embed("A short text")[0].outputs.embedding
        """
        run = functools.partial(self._pool, use_tqdm)
        call = PoolingCall(run, pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request)
        return call.embed(prompts)

    def classify(
        self,
        prompts: Prompts,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingForm = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Classify each prompt with a sequence classification model. The arguments and errors are those of `embed`.

        Returns:
            One output for each prompt, in order, with each label's probability in `outputs.probs`.

        Example:
            >>> llm.classify("What a good film")[0].outputs.probs
        """
        run = functools.partial(self._pool, use_tqdm)
        call = PoolingCall(run, pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request)
        return call.classify(prompts)

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingForm = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score pairs of texts with a cross-encoder, or by the cosine similarity of an embedding model's vectors.

        The keyword arguments and the errors are those of `embed`.

        Args:
            data_1: One query, or one for each document.
            data_2: The documents.

        Returns:
            One output for each document, in order, with the score in `outputs.score`.

        Example:
            >>> llm.score("Where is Paris?", ["Paris is in France.", "Cats purr."])[0].outputs.score
        """
        run = functools.partial(self._pool, use_tqdm)
        call = PoolingCall(run, pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request)
        return call.score(data_1, data_2, self._config.model, self._recipe)

    @list_keywords(TaskConfig)
    def map_dataset(
        self, dataset: "Dataset", *, steps: Steps | None = None, **task: Unpack[TaskArguments]
    ) -> "Dataset":
        """Add the model's answers to the rows of a Ray dataset.

        Args:
            dataset: The rows.
            steps: Several tasks by name, each a dict or a `Task`. The other arguments are then their defaults.

        Returns:
            A lazy dataset with the input's columns and the answers'. Consume it before this LLM shuts down.

        Raises:
            InputError: A task is not valid, or does not fit the dataset's columns.

        Example:
            >>> llm.map_dataset(dataset, prompt="Summarize: {text}").write_parquet("out")
        """
        from .dataset import map_dataset  # Imports Ray Data, which most scripts never need.

        return map_dataset(dataset, *self._tasks({**task, "steps": steps}))

    @list_keywords(TaskConfig)
    def map_table(
        self, table: TableT, *, steps: Steps | None = None, use_tqdm: bool = True, **task: Unpack[TaskArguments]
    ) -> TableT:
        """Add the model's answers to the rows of a table. A row that fails has its `error`, and is logged.

        Args:
            table: A pandas or Polars DataFrame, or an Arrow table.
            steps: Several tasks by name, each a dict or a `Task`. The other arguments are then their defaults.
            use_tqdm: Whether to show progress.

        Returns:
            A new table of the same kind, with the rows in order and the answers' columns after the input's.

        Raises:
            InputError: A task is not valid, or does not fit the table's columns.

        Example:
            >>> answered = llm.map_table(frame, prompt="Summarize: {text}")
        """
        from .tables import map_table

        answered: TableT = map_table(table, *self._tasks({**task, "steps": steps}), use_tqdm=use_tqdm)
        return answered

    def get_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer. Setting its `chat_template` changes this LLM's later chats."""
        tokenizer = self._checkpoint.tokenizer
        if self._own_template is _UNSEEN:
            self._own_template = copy.copy(tokenizer.chat_template)
        return tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the `SamplingParams` that a request gets when it is given none."""
        return self._checkpoint.default_params()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Clear the prefix cache, so that later requests compute their whole prompts again, as a fair timing needs.

        Args:
            reset_running_requests: Must be false. Running requests keep their cache, and need not be waited for.
            reset_connector: Has no effect, since there is no external cache.

        Returns:
            True, since it always succeeds.
        """
        checks.one_of("reset_running_requests", reset_running_requests, (False,))
        self._deployment.client.reset_prefix_cache()
        return True

    def stats(self) -> Stats:
        """Return the statistics of this LLM's work so far. It may be called while requests run."""
        return self._deployment.stats()

    def shutdown(self) -> None:
        """Stop the replicas. Requests that are still running end with a RunError."""
        self._deployment.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @functools.cached_property
    def _checkpoint(self) -> "Checkpoint":
        from ...actors.engine.models.checkpoint import Checkpoint  # Imports transformers, which takes seconds.

        return Checkpoint(self._config)

    @functools.cached_property
    def _recipe(self) -> Recipe | None:
        return read_recipe(self._config)

    def _pool(self, use_tqdm: bool | Callable[..., Any], requests: list[Request]) -> list[RequestOutput]:
        return self._answer(self._deployment.client.run(requests, len(requests)), len(requests), use_tqdm)

    def _tasks(self, arguments: Mapping[str, Any]) -> tuple[TaskList, dict[str, Client]]:
        """Validate task arguments against this model. Return the tasks, and a client by each step's name."""
        config = self._deployment.config
        tasks = self._with_template(read_tasks_for(config, arguments))
        return tasks, {name: self._adapters.client_for(task.lora, config) for name, task in tasks.tasks.items()}

    def _with_template(self, tasks: TaskList, names: Iterable[str] | None = None) -> TaskList:
        """Give the named steps, or all steps, any chat template that the user set on this LLM's tokenizer."""
        own = {name: tasks.tasks[name] for name in names or tasks.tasks}
        return tasks.replace(
            {
                name: msgspec.structs.replace(
                    task, chat_template_kwargs=self._with_set_template(task.chat_template_kwargs)
                )
                for name, task in own.items()
            }
        )

    def _with_set_template(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Add to `arguments` any chat template that the user set on the tokenizer, since workers have their own."""
        if self._own_template is _UNSEEN or (tokenizer := self.get_tokenizer()).chat_template == self._own_template:
            return arguments
        template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        return arguments | {"chat_template": template}

    def _run(
        self,
        given: GivenPrompts,
        sampling_params: ParamsForm,
        lora_request: AdaptersForm,
        tokenization: dict[str, Any],
        stream: bool = False,
    ) -> Generator[RequestOutput, None, None]:
        """Validate the arguments now, and return a generator that sends the requests once it is iterated."""
        params = read_params(sampling_params, len(given.prompts))
        keep = tokenization.pop("truncate_prompt_tokens", None)
        refuse_unsupported(**{f"tokenization_kwargs[{name!r}]": value for name, value in tokenization.items()})
        if keep is not None:
            distinct = {id(each): each or self.get_default_sampling_params() for each in params}
            changed = {key: _truncating(each, keep) for key, each in distinct.items()}
            params = [changed[id(each)] for each in params]
        prompts = list(map(with_label_descriptions, given.prompts, params))
        requests = [Request(prompt, each, stream=stream) for prompt, each in zip(prompts, params, strict=True)]
        client, config = self._deployment.client, self._deployment.config
        adapters = read_lora_requests(lora_request, len(requests), config)
        ready = with_images(requests, given.images, config) if given.images else requests
        return client.run(self._adapters.attach(ready, adapters) if any(adapters) else ready, len(requests))

    def _answer(
        self, outputs: Generator[RequestOutput, None, None], count: int, use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        with self._lock:
            first_id, self._requests_made = self._requests_made, self._requests_made + count
        by_position = {}
        new_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=not use_tqdm)
        with (
            new_bar(total=count, desc="Processed prompts", dynamic_ncols=True) as bar,
            contextlib.closing(outputs),
        ):
            for output in outputs:
                position = int(output.request_id)
                output.request_id = str(first_id + position)
                by_position[position] = output
                bar.update()
        ordered = [by_position[position] for position in range(count)]
        _report_failures(ordered)
        return ordered


def _truncating(params: SamplingParams, keep: int) -> SamplingParams:
    fields: dict[str, Any] = msgspec.structs.asdict(params) | {"truncate_prompt_tokens": keep}
    return SamplingParams(**fields)


def _report_failures(outputs: list[RequestOutput]) -> None:
    failed = [
        (position, output.outputs[0].error)
        for position, output in enumerate(outputs)
        if all(sample.finish_reason == "error" for sample in output.outputs)
    ]
    if not failed:
        return
    position, cause = failed[0]
    if len(failed) == len(outputs):
        kind = ConstraintError if str(cause).startswith(BAD_CONSTRAINT) else InputError
        raise kind(cause if len(outputs) == 1 else f"all {len(outputs)} requests failed; the first: {cause}")
    logger.warning("%d of %d requests failed; the first is number %d: %s", len(failed), len(outputs), position, cause)
