"""A task is what one step asks about each row. Its arguments are the same in jobs, tables and datasets."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import msgspec

from ...params import checks
from ...params.class_schema import ClassSchema
from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.keywords import EngineArguments, list_keywords
from ...params.labels import label_name
from ...params.lora import adapter_path
from ...params.pooling import PoolingParams
from ...params.sampling import SamplingParams
from ...params.spelling import require_known
from ...params.structured import GuidedDecodingParams, StructuredOutputsParams
from ..files.paths import model_location

DEFAULT_MAX_TOKENS = 1024
AUTO = "auto"
CONSTRAINT_FIELDS = {"structured_outputs": StructuredOutputsParams, "guided_decoding": GuidedDecodingParams}
RANDOM_FIELDS = ("temperature", "top_p", "top_k", "min_p", "n")
"""The sampling params that ask for randomness. A task that sets none of them gets the default temperature."""
FOR_EMBED = (
    *("embed", "pooling_params", "fill_null", "output_prefix", "where", "replaces"),
    *("model", "engine", "sampling_params"),
)
SAMPLING_FOR_EMBED = ("seed", "truncate_prompt_tokens")
"""A task with `embed` takes and inherits only these arguments and sampling params. The seed draws `sample_rows`."""
STUDENT_POOLING = PoolingParams().replace(task="embed", truncate_prompt_tokens=-1)


class TaskArguments(TypedDict, total=False):
    """The keyword arguments of a task. `TaskConfig` documents each."""

    prompt: str | None
    system: str | None
    messages_column: str | None
    embed: str | None
    pooling_params: PoolingParams | Mapping[str, Any] | None
    image_columns: Sequence[str] | None
    sampling_params: SamplingParams | Mapping[str, Any] | None
    params_column: str | None
    fill_null: Mapping[str, str] | None
    chat_template_kwargs: Mapping[str, Any] | None
    show_schema: bool
    answer_prefix: str | None
    output_prefix: str
    source_column: str | None
    chunk_tokens: int | Literal["auto"] | None
    chunk_overlap: int
    merge_chunks: bool
    calibrate: bool
    min_agreement: float | None
    min_recall: Mapping[Any, float] | None
    student_model: str | os.PathLike[str] | None
    examples: Any
    lora: str | os.PathLike[str] | None
    where: str | None


class StepArguments(TaskArguments, total=False):
    """The keyword arguments of one of several steps."""

    replaces: str | None
    model: str | os.PathLike[str]
    engine: EngineArguments | Mapping[str, Any]


class TaskConfig(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A task's arguments, validated and with their defaults filled in."""

    prompt: str | None = None
    """The user's message, in which {column} stands for a row's cell."""
    system: str | None = None
    """The system message, as plain text."""
    messages_column: str | None = None
    """A column of whole conversations, instead of prompt and system."""
    embed: str | None = None
    """Instead of prompt, the text for an embedding model, in which {column} stands for a row's cell."""
    pooling_params: dict[str, Any] = {}
    """With embed, a PoolingParams or a dict of its fields, such as {"prompt_name": "query"}."""
    image_columns: tuple[str, ...] | None = None
    """Columns of images, which go before the text. For an input of image files, the default is `path`."""
    sampling_params: SamplingParams
    """A SamplingParams, or a dict of its fields. A dict is greedy under a constraint, and allows 1,024 tokens."""
    params_column: str | None = None
    """A column of each row's own sampling params, as a struct or JSON text."""
    fill_null: dict[str, str] = {}
    """The text that stands in the prompt for a null, by column. A null in any other column fails its row."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the chat template, such as {"enable_thinking": false}."""
    show_schema: bool = False
    """Describe the constraint in the system message, since the model cannot see it otherwise."""
    answer_prefix: str | None = None
    """Text that starts the model's turn and is no part of the answer. A choice has a default, which "" turns off."""
    output_prefix: str = ""
    """A prefix for the name of every column that rayform adds."""
    source_column: str | None = None
    """The column to quote from and to split into chunks. The default is the one column that the prompt names."""
    chunk_tokens: int | str | None = None
    """Split the source into chunks of at most this many tokens; auto for what the context leaves."""
    chunk_overlap: int = 0
    """Start each chunk with at most this many tokens of the one before."""
    merge_chunks: bool = True
    """Merge the answers of a row's chunks. It is on by default, and otherwise each chunk gets a row."""
    calibrate: bool = False
    """With score_choices, remove the bias toward some labels that a sample of the input shows."""
    min_agreement: float | None = None
    """Let a small classifier answer easy rows, keeping at least this share of all labels the model's, such as 0.95."""
    min_recall: dict[str, float] = {}
    """With min_agreement, the least share of the model's rows for a label that must keep it: {"fraud": 0.9}."""
    student_model: str | None = None
    """With min_agreement, an embedding model for the small classifier, which otherwise uses n-grams."""
    examples: list[dict[str, str]] | None = None
    """Few-shot examples: rows with the prompt's columns and an `answer`, or a file of them."""
    lora: str | None = None
    """A LoRA adapter for the model: a folder that PEFT saved, or a name on the Hugging Face Hub."""
    where: str | None = None
    """With steps, a DuckDB expression over a row's columns and earlier steps. A step runs where it is true."""
    replaces: str | None = None
    """An earlier step, whose answer this one overwrites where it gets a valid one."""
    engine: EngineConfig
    """The arguments of `LLM`, other than the model."""
    unset: frozenset[str] = frozenset()
    """The settings that were left to a default which `with_defaults` supplies."""

    def __post_init__(self) -> None:
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                setattr(self, field.name, checks.flag(field.name, value))
            elif field.type in (str, str | None) and not isinstance(value, str | None):
                checks.refuse(field.name, "text", value)
            elif isinstance(field.default_factory, type) and not isinstance(value, field.default_factory):
                checks.refuse(field.name, f"a {field.default_factory.__name__}", value)
        if [self.prompt, self.messages_column, self.embed].count(None) != 2:
            raise InputError("set exactly one of prompt and messages_column, or else embed")
        self._check_embed()
        if self.system is not None and self.messages_column is not None:
            raise InputError("system goes with prompt; with messages_column, each conversation has its own")
        if self.image_columns is not None:
            self.image_columns = tuple(checks.strings("image_columns", self.image_columns))
        if not all(isinstance(text, str) for text in self.fill_null.values()):
            checks.refuse("fill_null", "a dict from columns to text", self.fill_null)
        constraint = self.constraint
        if self.show_schema and constraint is None and self.params_column is None:
            raise InputError("show_schema is set, but there is no schema or other constraint to show")
        if self.calibrate and not (constraint and constraint.score_choices):
            raise InputError("calibrate needs choice and score_choices, since it corrects the choices' probabilities")
        if constraint and constraint.source is not None and (self.source_column or self.chunk_tokens):
            raise InputError("the constraint's source is one text for all rows; leave it out to quote each row's own")
        self._check_chunks()
        self._check_student()

    def _check_student(self) -> None:
        if self.min_agreement is None:
            if self.min_recall or self.student_model is not None:
                raise InputError(f"{'min_recall' if self.min_recall else 'student_model'} needs min_agreement")
            return
        if self.constraint is None or self.constraint.choice is None:
            raise InputError("min_agreement needs a choice, since a student answers only with labels")
        if self.messages_column or self.image_columns or self.params_column:
            raise InputError(
                "a student reads only the prompt's cells, so min_agreement cannot go with messages_column, "
                "image_columns or params_column"
            )
        if self.replaces is not None:
            raise InputError("min_agreement is for a step with columns of its own, so it cannot go with replaces")
        if self.sampling_params.n > 1 or not self.merge_chunks:
            raise InputError("min_agreement needs one answer for each row, so n > 1 and merge_chunks=False are refused")
        self.min_agreement = _share("min_agreement", self.min_agreement)
        self.min_recall = {label_name(label): _share("min_recall", share) for label, share in self.min_recall.items()}
        require_known("label for min_recall", self.min_recall, self.constraint.labels())

    def _check_embed(self) -> None:
        if self.embed is None:
            if self.pooling_params:
                raise InputError("pooling_params needs embed")
            return
        require_known("pooling parameter", self.pooling_params, PoolingParams.__struct_fields__)
        _ = self.pooling
        for struct in (self, self.sampling_params):
            for field in msgspec.structs.fields(struct):
                default = field.default_factory() if callable(field.default_factory) else field.default
                is_used = field.name in (*FOR_EMBED, *SAMPLING_FOR_EMBED, "max_tokens", "unset")
                if not is_used and getattr(struct, field.name) != default:
                    raise InputError(f"{field.name} is for generated answers, so it cannot go with embed")

    def _check_chunks(self) -> None:
        self.chunk_overlap = checks.integer("chunk_overlap", self.chunk_overlap, 0)
        if self.chunk_tokens is None:
            if self.chunk_overlap or not self.merge_chunks:
                raise InputError(f"{'chunk_overlap' if self.chunk_overlap else 'merge_chunks'} needs chunk_tokens")
            return
        if not isinstance(self.chunk_tokens, str):
            self.chunk_tokens = checks.integer("chunk_tokens", self.chunk_tokens, 1)
            if self.chunk_overlap >= self.chunk_tokens:
                checks.refuse("chunk_overlap", f"less than chunk_tokens ({self.chunk_tokens})", self.chunk_overlap)
        elif self.chunk_tokens != AUTO:
            checks.refuse("chunk_tokens", f"an integer or {AUTO!r}", self.chunk_tokens)
        if self.prompt is None:
            raise InputError("chunk_tokens splits a column of the prompt, so it cannot go with messages_column")
        if self.chunk_tokens == AUTO and self.image_columns:
            raise InputError(f"chunk_tokens={AUTO!r} cannot count the tokens of images; give a number")
        if self.merge_chunks and self.params_column is None:
            require_mergeable(self.sampling_params)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate the arguments of a task and its model. The seed is fixed here, so that rerunning a row repeats
        it.
        """
        require_known("argument", arguments, StepArguments.__annotations__)
        given = {name: value for name, value in arguments.items() if value is not None}
        engine_arguments, params = given.pop("engine", {}), given.pop("sampling_params", {})
        engine = _engine_config(given.pop("model", None), engine_arguments)
        if isinstance(params, SamplingParams):
            params = msgspec.structs.asdict(params)
        elif not isinstance(params, Mapping):
            checks.refuse("sampling_params", "a SamplingParams or a dict", params)
        fields = {"max_tokens": DEFAULT_MAX_TOKENS, **params}
        unset = {"temperature"} if fields.keys().isdisjoint(RANDOM_FIELDS) else set()
        if fields.get("seed") is None:
            fields["seed"] = engine.seed
            unset |= {"seed"} - engine_arguments.keys()
        if isinstance(given.get("pooling_params"), PoolingParams):
            given["pooling_params"] = msgspec.to_builtins(given["pooling_params"])
        if "student_model" in given:
            given["student_model"] = _engine_config(given["student_model"], {}).model
        if "lora" in given:
            given["lora"] = model_location(adapter_path("lora", given["lora"]))
        examples = given.pop("examples", None)
        task = cls(sampling_params=sampling_params_from(fields), engine=engine, unset=frozenset(unset), **given)
        if examples is not None:
            from .examples import checked_examples  # It loads Arrow, and the flags are made from this module.

            task.examples = checked_examples(examples, task.prompt, task.source_column, task.constraint) or None
        task.pickled_class()  # A class that cannot reach the workers is refused before anything starts.
        return task

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        return self.sampling_params.structured_outputs

    @property
    def pooling(self) -> PoolingParams:
        """The pooling params of an `embed` task. The sampling params' truncation wins, since a retry can change it."""
        keep = self.sampling_params.truncate_prompt_tokens or self.pooling_params.get("truncate_prompt_tokens")
        return PoolingParams(**self.pooling_params).replace(task="embed", truncate_prompt_tokens=keep)

    @property
    def template(self) -> str:
        """The template whose {column} names are filled for each row: `prompt` or `embed`, or "" for conversations."""
        return self.prompt or self.embed or ""

    @property
    def student_engine(self) -> EngineConfig | None:
        """The engine of `student_model`. It runs on CPUs, since the task's own model may need every GPU."""
        if self.student_model is None:
            return None
        own = self.engine
        return EngineConfig(model=self.student_model, device="cpu", secrets=own.secrets, download_dir=own.download_dir)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return the task with `defaults` for the settings that were left unset."""
        params = {name: value for name, value in defaults.items() if name in self.unset}
        if self.constraint is None:
            params.pop("temperature", None)
        return msgspec.structs.replace(self, sampling_params=msgspec.structs.replace(self.sampling_params, **params))

    def pickled_class(self) -> bytes | None:
        """Return the constraint's Pydantic class as a pickle, or None. `as_data` omits it; `restore_class` restores
        it.
        """
        schema = self.constraint and self.constraint.json
        return schema.pickled_class() if isinstance(schema, ClassSchema) else None

    def as_data(self) -> dict[str, Any]:
        """Return the task as JSON values, without defaults or its model. A logits processor appears only by name."""
        data: dict[str, Any] = msgspec.to_builtins(self, str_keys=True, enc_hook=_qualified_name)
        data["sampling_params"] = without_defaults(data["sampling_params"])
        data["sampling_params"]["max_tokens"] = self.sampling_params.max_tokens  # It has two defaults.
        if self.constraint is not None and self.constraint.kind == "json":
            data["sampling_params"]["structured_outputs"]["json"] = self.constraint.schema()
        return {name: value for name, value in data.items() if name not in ("engine", "lora", "unset")}

    def as_arguments(self) -> dict[str, Any]:
        """Return every argument as a JSON value, even at its default, so that none is inherited from another step."""
        data, engine = self.as_data(), msgspec.to_builtins(msgspec.structs.asdict(self.engine))
        params = msgspec.to_builtins(msgspec.structs.asdict(SamplingParams())) | data["sampling_params"]
        del params["output_kind"]
        params = {name: params[name] for name in params if name not in RANDOM_FIELDS or "temperature" not in self.unset}
        own = {"model": engine.pop("model"), "engine": engine, "lora": self.lora, "sampling_params": params}
        return dict.fromkeys(StepArguments.__annotations__) | data | own


class Task(dict[str, Any]):
    """The arguments of one step, such as its prompt. A plain dict with the same keys works too.

    An argument that is left out comes from the step that this one replaces, or else from the job.

    Example:
        >>> Task(prompt="{text}\\nIs it urgent?", where="topic = 'billing'")
    """

    @list_keywords(TaskConfig, EngineConfig)
    def __init__(self, **arguments: Unpack[StepArguments]) -> None:
        """Describe a step. Its values are validated later, with the whole job.

        Raises:
            InputError: An argument's name is unknown.
        """
        require_known("argument", arguments, StepArguments.__annotations__)
        super().__init__(arguments)


def without_defaults(params: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the float sampling params that equal their defaults, which msgspec's `omit_defaults` may keep."""
    defaults = SamplingParams()
    return {
        name: each for name, each in params.items() if not isinstance(each, float) or each != getattr(defaults, name)
    }


def require_mergeable(params: SamplingParams) -> None:
    constraint = params.structured_outputs
    if constraint is None or not (constraint.is_json or constraint.choice):
        what = "free text" if constraint is None else f"a {constraint.kind}"
        raise InputError(
            f"only JSON and choices can be merged over chunks, and not {what}; "
            "set merge_chunks=False (--no-merge-chunks) for a row for each chunk"
        )


def restore_class(arguments: dict[str, Any], pickled_class: bytes) -> None:
    """Put a Pydantic class back into a task's arguments, which have only its schema."""
    constraint = arguments["sampling_params"]["structured_outputs"]
    constraint["json"] = ClassSchema(constraint["json"], pickled_class)


def sampling_params_from(fields: Mapping[str, Any]) -> SamplingParams:
    """Make SamplingParams from a dict. The error for a misspelt field suggests the nearest name."""
    require_known("sampling parameter", fields, SamplingParams.__struct_fields__)
    constraints = {}
    for name, kind in CONSTRAINT_FIELDS.items():
        if isinstance(options := fields.get(name), Mapping):
            require_known(f"field of {name}", options, kind.__struct_fields__)
            constraints[name] = kind(**options)
    params = SamplingParams(**{**fields, **constraints})
    if not params.detokenize:
        checks.refuse("detokenize", "True, since the output columns hold text", False)
    return params


def _share(name: str, value: Any) -> float:
    if not 0 < (share := checks.number(name, value, 0, 1)) < 1:
        checks.refuse(name, "above 0 and below 1, such as 0.95", value)
    return share


def _engine_config(model: Any, arguments: Any) -> EngineConfig:
    if model is None:
        raise InputError("the job has no model; set it with --model or in the job file")
    if not isinstance(arguments, Mapping) or "model" in arguments:
        checks.refuse("engine", "a dict of the arguments of LLM, without model", arguments)
    config = EngineConfig.from_arguments(model, **arguments)
    config.model = model_location(config.model)
    config.tokenizer = config.tokenizer and model_location(config.tokenizer)
    return config


def _qualified_name(value: Any) -> str:
    if not callable(value):
        raise InputError(f"{value!r:.80} is not a JSON value")
    return str(getattr(value, "__qualname__", type(value).__qualname__))
