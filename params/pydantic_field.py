"""Lets a msgspec Struct be a field of a Pydantic model, without rayform depending on Pydantic."""

from typing import Any

import msgspec

from .errors import InputError


class PydanticField:
    """A mixin that lets Pydantic validate a Struct from an instance or a dict, and dump it as a dict."""

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def validate(value: Any) -> Any:
            try:
                return value if isinstance(value, cls) else msgspec.convert(value, cls, strict=False, str_keys=False)
            except msgspec.ValidationError as error:
                raise InputError(str(error)) from None

        serializer = core_schema.plain_serializer_function_ser_schema(msgspec.to_builtins)
        return core_schema.no_info_plain_validator_function(validate, serialization=serializer)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        _, definitions = msgspec.json.schema_components([cls], ref_template="{name}")

        def inlined(schema: Any) -> Any:  # Pydantic resolves only references of its own.
            if isinstance(schema, list):
                return [inlined(item) for item in schema]
            if not isinstance(schema, dict):
                return schema
            if "$ref" in schema:
                return inlined(definitions[schema["$ref"]])
            return {key: inlined(value) for key, value in schema.items()}

        return inlined(definitions[cls.__name__])
