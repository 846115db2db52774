"""`StructuredOutputsParams`: a constraint on the form of an answer, such as a JSON Schema or a list of choices."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec

from .class_schema import ClassSchema
from .errors import ConstraintError as ConstraintError
from .errors import InputError
from .labels import Label, checked_choices, label_name, schema_labels
from .quote import read_locale

KINDS = ("json", "regex", "choice", "grammar", "json_object")
MAX_QUOTED_CHARACTERS = 4_000_000


class _KeywordOnly(msgspec.Struct, kw_only=True):
    """Keyword-only fields, kept in a base class so that they follow every subclass's positional fields."""

    source: str | None = None
    """The text from which the schema's quotes are copied. It may differ per request; the schema compiles only once."""
    locale: str | None = None
    """The CLDR locale of quoted dates and numbers, such as "en_GB". It adds month names and disambiguates 03/04/2031.
    """
    exact_scores: bool = False
    """With `score_choices`, score every label to its end, however unlikely it is. That is slow with many labels."""


class StructuredOutputsParams(_KeywordOnly, omit_defaults=True, forbid_unknown_fields=True, repr_omit_defaults=True):
    """A constraint on the answer, for `SamplingParams(structured_outputs=...)`.

    Set exactly one of `json`, `regex`, `choice`, `grammar` and `json_object`. The other fields are options.

    Raises:
        ConstraintError: No constraint or several are set, or a value is malformed or does not suit the constraint.

    Example:
        >>> constraint = StructuredOutputsParams(choice=["positive", "negative"])
        >>> llm.generate("Lovely soup. Sentiment:", SamplingParams(structured_outputs=constraint))
    """

    json: Any = None
    """A JSON Schema: a dict, JSON text, a dataclass, a TypedDict, or a Pydantic class, whose validators also run."""
    regex: str | None = None
    """A regular expression that the whole answer matches."""
    choice: Sequence[str | bool | int | float] | dict[str, str] | None = None
    """The possible answers: strings, booleans or numbers. A dict maps each to a description that the model is shown."""
    grammar: str | None = None
    """A grammar in GBNF or Lark."""
    json_object: bool | None = None
    """Require a JSON object, with any keys and values."""
    disable_any_whitespace: bool | None = None
    """None and True format JSON with the spaces of `json.dumps`. False allows free whitespace of bounded length."""
    disable_additional_properties: bool | None = None
    """True forbids unlisted keys, and False follows the standard. None forbids them where properties are listed."""
    whitespace_pattern: str | None = None
    """A regular expression for the whitespace between the parts of JSON."""
    structural_tag: str | None = None
    """Not supported: setting it is an error."""
    finish_within_max_tokens: bool = False
    """Complete the answer validly before `max_tokens` runs out, instead of letting it be cut off."""
    score_choices: bool = False
    """Report the probability of each choice, or of each value of a boolean or an enum, in `probabilities`."""

    def __post_init__(self) -> None:
        if hasattr(model := self.json, "model_json_schema"):
            self.json = model.model_json_schema()
            if hasattr(model, "model_validate_json") and isinstance(self.json, dict):
                self.json = ClassSchema(self.json, model if isinstance(model, type) else type(model))
        elif isinstance(model, type) and (dataclasses.is_dataclass(model) or hasattr(model, "__required_keys__")):
            self.json = _schema_of_fields(model)
        if self.structural_tag is not None:
            raise ConstraintError("structural_tag is not supported")
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise ConstraintError(f"set exactly one of {', '.join(KINDS)}; got {' and '.join(given) or 'none'}")
        self._check_constraint()
        self._check_options()
        if self.source is not None:
            self._check_source(self.source)
        if self.locale is not None:
            self._check_locale(self.locale)

    @property
    def kind(self) -> str:
        """The name of the field that holds the constraint."""
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def is_json(self) -> bool:
        return self.kind in ("json", "json_object")

    @property
    def has_typed_choices(self) -> bool:
        return self.choice is not None and not isinstance(next(iter(self.choice)), str)

    def schema(self) -> Any:
        """Return the parsed JSON Schema of a `json` or `json_object` constraint.

        Raises:
            ConstraintError: The schema is text that is not valid JSON.
        """
        if self.json_object:
            return {"type": "object"}
        if not isinstance(self.json, str):
            return self.json
        try:
            return json.loads(self.json.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ConstraintError(f"the schema is not valid JSON: {error}") from None

    def labels(self) -> dict[str, Label]:
        """Return the answers of a choice, a boolean or an enum, by their names in `probabilities`."""
        if self.choice is not None:
            return {(name := label_name(value)): Label(name, value) for value in self.choice}
        return schema_labels(self.schema()) if self.json is not None else {}

    def _check_constraint(self) -> None:
        value = getattr(self, self.kind)
        if self.kind == "choice":
            if not isinstance(value, list | tuple | Mapping) or not value:
                raise ConstraintError(f"choice must be a non-empty list of strings, got {value!r:.80}")
            self.choice = _described(value) if isinstance(value, Mapping) else checked_choices(value)
        elif self.kind == "json_object":
            if value is not True:
                raise ConstraintError(f"json_object must be True, got {value!r:.80}")
        elif isinstance(value, str):
            if not (value if self.kind == "regex" else value.strip()):
                raise ConstraintError(f"{self.kind} is empty")
        elif self.kind != "json":
            raise ConstraintError(f"{self.kind} must be a string, got {value!r:.80}")
        elif not isinstance(value, dict | bool):
            raise ConstraintError(f"json must be a dict, JSON text or a Pydantic class, got {value!r:.80}")

    def _check_options(self) -> None:
        for option in (
            "disable_any_whitespace",
            "disable_additional_properties",
            "finish_within_max_tokens",
            "score_choices",
            "exact_scores",
        ):
            if getattr(self, option) not in (None, True, False):
                raise ConstraintError(f"{option} must be True or False, got {getattr(self, option)!r:.80}")
        if not isinstance(self.whitespace_pattern, str | None):
            raise ConstraintError(f"whitespace_pattern must be a string, got {self.whitespace_pattern!r:.80}")
        if self.whitespace_pattern is not None and self.disable_any_whitespace:
            raise ConstraintError("whitespace_pattern contradicts disable_any_whitespace=True")
        if self.score_choices and not self.labels():
            raise ConstraintError(
                f"score_choices needs choice, or a schema that is a boolean or an enum, not this {self.kind}"
            )

    def _check_locale(self, locale: object) -> None:
        if self.json is None:
            raise ConstraintError(f"locale is for the quotes of a json schema, and cannot go with {self.kind}")
        if not isinstance(locale, str):
            raise ConstraintError(f"locale must be a string such as 'en_GB', got {locale!r:.80}")
        try:
            read_locale(locale)
        except InputError as error:
            raise ConstraintError(str(error)) from None

    def _check_source(self, source: object) -> None:
        if not isinstance(source, str):
            raise ConstraintError(f"source must be a string, got {source!r:.80}")
        if self.json is None:
            raise ConstraintError(f"source is for the quotes of a json schema, and cannot go with {self.kind}")
        if len(source) > MAX_QUOTED_CHARACTERS:
            raise ConstraintError(f"source has {len(source):,} characters, and the limit is {MAX_QUOTED_CHARACTERS:,}")
        try:
            source.encode()
        except UnicodeEncodeError as error:
            raise ConstraintError(f"source holds a lone surrogate, at position {error.start}") from None


class GuidedDecodingParams(StructuredOutputsParams):
    """The older name of `StructuredOutputsParams`, for `SamplingParams(guided_decoding=...)`."""

    backend: str | None = None
    """Accepted for vLLM scripts and ignored: rayform picks how to enforce a constraint, which changes no answer."""
    disable_fallback: bool = False
    """Accepted for vLLM scripts and ignored, like `backend`."""

    @classmethod
    def from_optional(cls, **fields: Any) -> Self | None:
        """Build a constraint from the constructor's arguments, or return None if they set no constraint."""
        if all(fields.get(kind) is None for kind in (*KINDS, "structural_tag")):
            return None
        return cls(**fields)

    def modernized(self) -> StructuredOutputsParams:
        fields = StructuredOutputsParams.__struct_fields__
        return StructuredOutputsParams(**{name: getattr(self, name) for name in fields})


def _schema_of_fields(model: type) -> dict[str, Any]:
    """Return the JSON Schema of a dataclass or a TypedDict, as Pydantic derives it."""
    try:
        from pydantic import TypeAdapter

        return TypeAdapter(model).json_schema()
    except Exception as error:  # Pydantic may be missing, and has many errors of its own.
        raise ConstraintError(f"json={model.__name__} needs Pydantic to write its schema: {error!s:.200}") from None


def _described(labels: Mapping[str, object]) -> dict[str, str]:
    """Validate a mapping from labels to descriptions. A description of None becomes ""."""
    for label, description in labels.items():
        if not isinstance(label, str):
            raise ConstraintError(f"a choice with a description must be a string, got {label!r:.80}")
        if not isinstance(description, str | None):
            raise ConstraintError(f"the description of choice {label!r:.80} must be a string, got {description!r:.80}")
    return {label: str(description or "") for label, description in labels.items()}
