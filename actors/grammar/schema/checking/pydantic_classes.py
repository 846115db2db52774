"""Validates answers with a Pydantic class, and derives its schemas. Imported lazily, since it needs Pydantic."""

import json
import re
import threading
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from .....params.class_schema import ClassSchema
from .....params.quote import decimal_keywords
from .....params.structured import ConstraintError
from .....params.wire import describe
from ..reading.formats import LOCAL_DATE_TIME, LOCAL_TIME
from ..reading.keywords import NUMBER_IN_STRING, NUMBER_PATTERN
from ..reading.paths import pointer, subschemas

_Schema = dict[str, Any]

_HEX, _REAL = "[0-9A-Fa-f]", r"[0-9]{1,19}(?:\.[0-9]{1,20})?"
# Formats that only Pydantic knows.
_FORMATS: dict[str, _Schema] = {
    **{
        f"uuid{n}": {"pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}$"}
        for n in range(1, 9)
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "fraction": {"pattern": f"^-?(?:{_REAL}|[0-9]{{1,19}}/[1-9][0-9]{{0,18}})$"},
    "base64": {"pattern": "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
}


class PydanticClass:
    def __init__(self, schema: ClassSchema) -> None:
        self._schema = schema
        try:
            self._model = model = schema.load_class()
        except ValueError as error:
            raise ConstraintError(str(error)) from None
        # cloudpickle can later load another version of the class into the same object, so capture the validator now.
        is_usual = (
            getattr(model.model_validate_json, "__func__", None) is vars(BaseModel)["model_validate_json"].__func__
        )
        self._validate = model.__pydantic_validator__.validate_json if is_usual else model.model_validate_json

    def schema_for_validation(self) -> _Schema:
        return self._generate(_ForValidation)

    def schema_for_masks(self) -> _Schema:
        return self._generate(_ForMasks)

    def schema_for_columns(self) -> _Schema:
        return self._generate(_ForColumns)

    def error(self, text: str) -> str | None:
        """Return a one-line reason why the class rejects the JSON `text`, or None if it accepts it."""
        try:
            self._validate(text)
        except BaseException as error:  # A validator is the user's code. Even its `sys.exit` fails just one sample.
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            return f"{self._model.__name__} rejects the answer{_reason(error):.300}"
        return None

    def _generate(self, generator: type[GenerateJsonSchema]) -> _Schema:
        """Generate the class's schema with `generator`, unless the user edited or customized the schema."""
        try:
            usual = self._model.model_json_schema(schema_generator=GenerateJsonSchema)
        except TypeError:
            return self._schema
        if json.dumps(usual, default=repr) != json.dumps(self._schema, default=repr):
            return self._schema
        return dict(self._model.model_json_schema(schema_generator=generator))


def _reason(error: BaseException) -> str:
    try:
        if not isinstance(error, ValidationError):
            return f": {describe(error)}"
        first = error.errors()[0]
        return " " + describe(ValueError(f"at {pointer(first['loc'])}: {first['msg']}"))
    except Exception:  # Its `__str__` is the user's code too.
        return f": {type(error).__name__}"


class _ForValidation(GenerateJsonSchema):
    """Generates the schema for validation, without the keywords that would reject values that the class accepts.

    These are the formats of naive times, and the schemas of dict keys. The class itself checks both.
    """

    def datetime_schema(self, schema: Any) -> _Schema:
        return {"type": "string"} if _is_naive(schema) else super().datetime_schema(schema)

    def time_schema(self, schema: Any) -> _Schema:
        return {"type": "string"} if _is_naive(schema) else super().time_schema(schema)

    def dict_schema(self, schema: Any) -> _Schema:
        return {key: value for key, value in super().dict_schema(schema).items() if key != "propertyNames"}

    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema


class _ForColumns(GenerateJsonSchema):
    """Generates the schema for output columns, marking each Decimal with declared places as a decimal column."""

    def decimal_schema(self, schema: Any) -> _Schema:
        if schema.get("decimal_places") is None:
            return super().decimal_schema(schema)
        return {"type": "number", **decimal_keywords(schema)}


class _ForMasks(GenerateJsonSchema):
    """Generates the schema for masks. Where Pydantic's allows any string, this allows only those the class parses."""

    def generate(self, schema: Any, mode: Any = "validation") -> _Schema:
        generated = super().generate(schema, mode)
        for _, part in subschemas(generated):
            part.update(_FORMATS.get(str(part.get("format")), {}) | part)
        return generated

    def decimal_schema(self, schema: Any) -> _Schema:
        number, _ = super().decimal_schema(schema)["anyOf"]
        if pattern := _decimal_pattern(schema.get("max_digits"), schema.get("decimal_places")):
            number[NUMBER_PATTERN] = pattern
        special = [{"enum": ["NaN", "Infinity", "-Infinity"]}] if schema.get("allow_inf_nan") else []
        return {"anyOf": [number, _in_string(number), *special]}

    def complex_schema(self, schema: Any) -> _Schema:
        return {"type": "string", "pattern": f"^-?{_REAL}(?:j|[+-]{_REAL}j)?$"}

    def datetime_schema(self, schema: Any) -> _Schema:
        naive = {"type": "string", "pattern": f"^{LOCAL_DATE_TIME}$"}
        return naive if _is_naive(schema) else super().datetime_schema(schema)

    def time_schema(self, schema: Any) -> _Schema:
        return {"type": "string", "pattern": f"^{LOCAL_TIME}$"} if _is_naive(schema) else super().time_schema(schema)

    def url_schema(self, schema: Any) -> _Schema:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        return super().url_schema(schema) | ({"pattern": f"^(?:{schemes})://"} if schemes else {})

    def dict_schema(self, schema: Any) -> _Schema:
        keys = self._as_keys(self.generate_inner(schema["keys_schema"])) if "keys_schema" in schema else {}
        return super().dict_schema(schema) | ({} if keys in ({}, {"type": "string"}) else {"propertyNames": keys})

    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema

    def _as_keys(self, values: _Schema) -> _Schema:
        """Convert the schema of a dict's keys into a schema of the strings that represent them in JSON."""
        if "$ref" in values:
            return self._as_keys(self.definitions.get(self.json_to_defs_refs[values["$ref"]], {}))
        if "anyOf" in values:
            return {"anyOf": [self._as_keys(option) for option in values["anyOf"] if option.get("type") != "null"]}
        if values.get("type") == "boolean":
            values = {"enum": [True, False]} | values
        if listed := [values["const"]] if "const" in values else values.get("enum"):
            return {"enum": [value if isinstance(value, str) else json.dumps(value) for value in listed]}
        if values.get("type") in ("integer", "number"):
            return _in_string(values)
        return values if values.get("type") == "string" else {}


def _is_naive(schema: Any) -> bool:
    return bool(schema.get("tz_constraint") == "naive")


def _in_string(number: _Schema) -> _Schema:
    return number | {"type": "string", NUMBER_IN_STRING: number["type"]}


def _decimal_pattern(max_digits: int | None, places: int | None) -> str | None:
    """Return a pattern for decimals within these limits. Like Pydantic, it ignores trailing zeros and a leading 0."""

    def spelled(whole: int | None, after: int) -> str:
        fraction = rf"\.[0-9]{{1,{after}}}0*" if after else r"\.0+"
        return f"0{fraction}" if whole == 0 else f"[0-9]{{1,{whole or ''}}}(?:{fraction})?"

    if max_digits is None:
        return None if places is None else f"^-?{spelled(None, places)}$"
    splits = range(max_digits + 1) if places is None else [min(places, max_digits)]
    return f"^-?(?:{'|'.join(spelled(max_digits - after, after) for after in splits)})$"
