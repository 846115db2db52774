"""The check of a finished JSON answer, and the spans of its quotes. It needs no tokenizer."""

from typing import Any

from ...params.class_schema import ClassSchema
from ...params.outputs import Span
from ...params.structured import StructuredOutputsParams
from .schema.checking.validator import JsonValidator
from .schema.reading.document import Document


def has_quotes(params: StructuredOutputsParams | None) -> bool:
    """It reads the whole schema, so ask once for each. One that is malformed is a ConstraintError."""
    return params is not None and params.json is not None and Document(params.schema()).has_quotes


class JsonChecker:
    """Build it once for a `json` or `json_object` constraint, and use it with any source."""

    def __init__(self, params: StructuredOutputsParams) -> None:
        schema, self._class = params.schema(), None
        if isinstance(schema, ClassSchema):
            from .schema.checking.pydantic_classes import PydanticClass

            self._class = PydanticClass(schema)
            schema = self._class.schema_for_validation()
        document = Document(schema)
        self.has_quotes = document.has_quotes
        self._validator = JsonValidator(document)

    def error(self, text: str, source: str | None = None) -> str | None:
        """Why `text` is not a valid answer, in one line, or None if it is."""
        return self._validator.error(text, source) or (self._class.error(text) if self._class else None)

    def spans(self, value: Any, source: str) -> list[Span]:
        """Where the quotes of a valid answer's parsed value stand in `source`."""
        return self._validator.spans(value, source) if self.has_quotes else []
