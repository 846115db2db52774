"""Validates and parses a finished JSON answer, and finds the spans of its quotes. It needs no tokenizer."""

import json
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from operator import getitem
from typing import Any

import msgspec

from ...params.class_schema import ClassSchema
from ...params.outputs import Span
from ...params.structured import StructuredOutputsParams
from .schema.checking.spans import find_spans
from .schema.checking.typed_answers import Resolved, Resolver
from .schema.checking.validator import JsonValidator, parse_json
from .schema.reading.document import SchemaDocument
from .schema.reading.paths import pointer
from .source.numbers import number_readings
from .source.spellings import Kind, QuoteSource

_exact_encoder = msgspec.json.Encoder(decimal_format="number")


def has_quotes(params: StructuredOutputsParams | None) -> bool:
    """Tell whether the constraint has a quote field, and so needs a source.

    A malformed schema raises ConstraintError.
    """
    return params is not None and params.json is not None and SchemaDocument(params.schema()).has_quotes


class JsonChecker:
    """Validates and parses the answers to one `json` or `json_object` constraint, against any source text."""

    def __init__(self, params: StructuredOutputsParams) -> None:
        schema, self._class, self._locale = params.schema(), None, params.locale
        if isinstance(schema, ClassSchema):
            from .schema.checking.pydantic_classes import PydanticClass

            self._class = PydanticClass(schema)
            schema = self._class.schema_for_validation()
        document = SchemaDocument(schema)
        self.has_quotes = document.has_quotes
        self._validator = JsonValidator(document)
        self._resolver = Resolver(document) if document.may_have_typed_quotes else None

    def error(self, text: str, source: str | None = None) -> str | None:
        """Say in one line why `text` is not a valid answer, or return None if it is."""
        try:
            value = parse_json(text)
            resolved = self._resolve(text, source)
        except (ValueError, RecursionError) as error:
            return f"the answer is not valid JSON: {error}"
        if resolved.quotes:
            value = json.loads(text := _exact_text(resolved.value))
        return (
            resolved.error()
            or self._validator.error(value, source, _values(resolved))
            or (self._class.error(text) if self._class else None)
        )

    def class_error(self, text: str, source: str | None = None) -> str | None:
        """Say why the Pydantic class rejects an answer that meets the schema, or return None if it does not."""
        with suppress(ValueError):  # The class reports any malformed JSON below.
            resolved = self._resolve(text, source)
            text = _exact_text(resolved.value) if resolved.quotes else text
        return self._class.error(text) if self._class else None

    def parse(self, text: str, source: str | None = None) -> Any:
        """Return the JSON value of a valid answer, in which a quoted date is ISO text and a quoted number a number."""
        resolved = self._resolve(text, source)
        return parse_json(_exact_text(resolved.value) if resolved.quotes else text)

    def spans(self, text: str, source: str) -> list[Span]:
        """Return the position in `source` of each quote of a valid answer."""
        if not self.has_quotes:
            return []
        resolved = self._resolve(text, source)
        places = self._validator.quoted_places(self.parse(text, source), source, _values(resolved))
        kinds: dict[str, Kind | None] = dict.fromkeys(places)
        kinds |= {pointer(path)[1:]: quote.kind for path, quote in resolved.quotes.items()}
        return find_spans(parse_json(text), kinds, QuoteSource(source, self._locale))

    def with_spellings(self, answer: Any, source: str | None) -> Any:
        """Return a copy of a JSON value, with each quoted date and number replaced by its spelling in `source`."""
        if self._resolver is None or source is None:
            return answer
        root = json.loads(json.dumps([answer]))
        quotes = self._resolver.resolve(root[0], QuoteSource(source, self._locale), find_spellings=True).quotes
        for path, quote in quotes.items():
            *parents, last = 0, *path
            reduce(getitem, parents, root)[last] = quote.spelling
        return root[0]

    def _resolve(self, text: str, source: str | None) -> Resolved:
        if self._resolver is None or source is None:
            return Resolved(None, {}, [])
        return self._resolver.resolve(json.loads(text, parse_float=Decimal), QuoteSource(source, self._locale))


def with_values(text: str, parsed: Any) -> str:
    """Serialize `parsed` as JSON, taking its numbers at full precision from `text`, the answer it was parsed from."""

    def exact(written: Any, value: Any) -> Any:
        if isinstance(written, dict):
            return {key: exact(member, value[key]) for key, member in written.items()}
        if isinstance(written, list):
            return list(map(exact, written, value))
        if isinstance(written, str) and isinstance(value, float):
            return next((reading for reading in number_readings(written) if float(reading) == value), value)
        return value if isinstance(written, str) else written

    return text if json.loads(text) == parsed else _exact_text(exact(json.loads(text, parse_float=Decimal), parsed))


def _exact_text(value: Any) -> str:
    return msgspec.json.format(_exact_encoder.encode(value), indent=0).decode()


def _values(resolved: Resolved) -> set[str | float]:
    """Return the values of the quoted dates and numbers, as the ISO text and floats that the validator sees."""
    readings = (quote.readings[0] for quote in resolved.quotes.values())
    return {float(reading) if isinstance(reading, Decimal) else str(reading) for reading in readings}
