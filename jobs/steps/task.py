"""What is asked about each row: the arguments that `BatchJob` and `map_dataset` share."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from ...params import checks
from ...params.class_schema import ClassSchema
from ...params.errors import InputError
from ...params.sampling import SamplingParams
from ...params.spelling import require_known
from ...params.structured import GuidedDecodingParams, StructuredOutputsParams

DEFAULT_MAX_TOKENS = 1024
AUTO = "auto"
CONSTRAINT_FIELDS = {"structured_outputs": StructuredOutputsParams, "guided_decoding": GuidedDecodingParams}


class Task(msgspec.Struct, kw_only=True, omit_defaults=True):
    prompt: str | None = None
    """The user's message, in which {column} stands for a row's cell."""
    system: str | None = None
    """The system message, as plain text."""
    messages_column: str | None = None
    """A column of whole conversations, instead of prompt and system."""
    image_columns: tuple[str, ...] | None = None
    """Columns of images, which go before the text. For an input of image files, the default is `path`."""
    sampling_params: SamplingParams
    params_column: str | None = None
    """A column of each row's own sampling params, as a struct or JSON text."""
    chat_template_kwargs: dict[str, Any] = {}
    show_schema: bool = False
    """Add the constraint to the system message, since a mask tells the model nothing."""
    output_prefix: str = ""
    """Put before the name of every column that rayform adds."""
    source_column: str | None = None
    """The text that quotes are copied from and that is split. The default is the one column that the prompt names."""
    chunk_tokens: int | str | None = None
    """Split the source into chunks of at most this many tokens; auto for what the context leaves."""
    chunk_overlap: int = 0
    """Start each chunk with at most this many tokens of the one before."""
    merge_chunks: bool = True
    """Merge the answers of a row's chunks. It is on by default, and otherwise each chunk gets a row."""
    calibrate: bool = False
    """With score_choices, remove the bias toward some labels that a sample of the input shows."""
    examples: list[dict[str, str]] | None = None
    """Rows with the prompt's columns and an `answer`, which the model sees as earlier turns."""

    def __post_init__(self) -> None:
        for field in ("prompt", "system", "messages_column", "params_column", "output_prefix", "source_column"):
            if not isinstance(getattr(self, field), str | None):
                checks.refuse(field, "text", getattr(self, field))
        if (self.prompt is None) == (self.messages_column is None):
            raise InputError("set exactly one of prompt and messages_column")
        if self.system is not None and self.messages_column is not None:
            raise InputError("system goes with prompt; with messages_column, each conversation has its own")
        if self.image_columns is not None:
            self.image_columns = tuple(checks.strings("image_columns", self.image_columns))
        if not isinstance(self.chat_template_kwargs, dict):
            checks.refuse("chat_template_kwargs", "a dict", self.chat_template_kwargs)
        self.show_schema = checks.flag("show_schema", self.show_schema)
        if self.show_schema and self.sampling_params.structured_outputs is None and self.params_column is None:
            raise InputError("show_schema is set, but there is no schema or other constraint to show")
        self.calibrate = checks.flag("calibrate", self.calibrate)
        constraint = self.sampling_params.structured_outputs
        if self.calibrate and not (constraint and constraint.score_choices):
            raise InputError("calibrate needs choice and score_choices, since it corrects the choices' probabilities")
        if constraint and constraint.source is not None and (self.source_column or self.chunk_tokens):
            raise InputError("the constraint's source is one text for all rows; leave it out to quote each row's own")
        self._check_chunks()

    def _check_chunks(self) -> None:
        self.chunk_overlap = checks.integer("chunk_overlap", self.chunk_overlap, 0)
        self.merge_chunks = checks.flag("merge_chunks", self.merge_chunks)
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
    def from_arguments(cls, arguments: Mapping[str, Any], default_seed: int | None) -> Self:
        """The seed is fixed here, so that a row draws the same noise when it is run again."""
        require_known("argument", arguments, cls.__struct_fields__)
        given = {name: value for name, value in arguments.items() if value is not None}
        params = given.pop("sampling_params", {})
        if isinstance(params, SamplingParams):
            params = msgspec.structs.asdict(params)
        elif not isinstance(params, Mapping):
            checks.refuse("sampling_params", "a SamplingParams or a dict", params)
        fields = {"max_tokens": DEFAULT_MAX_TOKENS, **params}
        if fields.get("seed") is None:
            fields["seed"] = default_seed
        examples = given.pop("examples", None)
        task = cls(sampling_params=sampling_params_from(fields), **given)
        if examples is not None:
            from .examples import checked_examples  # It loads Arrow, and the flags are made from this module.

            constraint = task.sampling_params.structured_outputs
            task.examples = checked_examples(examples, task.prompt, task.source_column, constraint) or None
        task.pickled_class()  # A class that cannot reach the workers is refused before anything starts.
        return task

    def pickled_class(self) -> bytes | None:
        """The constraint's Pydantic class, which `as_data` leaves out. `restore_class` takes it back."""
        constraint = self.sampling_params.structured_outputs
        return constraint.json.pickled_class() if constraint and isinstance(constraint.json, ClassSchema) else None

    def as_data(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON values. A logits processor is only named."""
        data: dict[str, Any] = msgspec.to_builtins(self, str_keys=True, enc_hook=_qualified_name)
        data["sampling_params"]["max_tokens"] = self.sampling_params.max_tokens  # It has two defaults.
        constraint = self.sampling_params.structured_outputs
        if constraint is not None and constraint.kind == "json":
            data["sampling_params"]["structured_outputs"]["json"] = constraint.schema()
        return data


def require_mergeable(params: SamplingParams) -> None:
    constraint = params.structured_outputs
    if constraint is None or not (constraint.is_json or constraint.choice):
        what = "free text" if constraint is None else f"a {constraint.kind}"
        raise InputError(
            f"only JSON and choices can be merged over chunks, and not {what}; "
            "set merge_chunks=False (--no-merge-chunks) for a row for each chunk"
        )


def restore_class(arguments: dict[str, Any], pickled_class: bytes) -> None:
    """Puts a Pydantic class back into the arguments that `Task.as_data` gave."""
    constraint = arguments["sampling_params"]["structured_outputs"]
    constraint["json"] = ClassSchema(constraint["json"], pickled_class)


def sampling_params_from(fields: Mapping[str, Any]) -> SamplingParams:
    """Like the constructor, but a misspelt field gets the nearest name."""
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


def _qualified_name(value: Any) -> str:
    if not callable(value):
        raise InputError(f"{value!r:.80} is not a JSON value")
    return str(getattr(value, "__qualname__", type(value).__qualname__))
