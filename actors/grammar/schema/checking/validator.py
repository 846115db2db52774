"""Validates a finished JSON answer against the user's own schema, with jsonschema-rs."""

import copy
import json
import math
import sys
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import Any

import jsonschema_rs

from .....params.errors import InputError
from .....params.quote import QUOTE_KEYWORD
from .....params.structured import ConstraintError
from ...source.boundaries import why_no_quote
from ..reading.document import SchemaDocument, malformed
from ..reading.formats import KNOWN_FORMATS
from ..reading.paths import pointer, subschemas_and_targets

# The validator reports the annotations of the subschemas that a value meets, which tells which strings are quotes.
_QUOTE_ANNOTATION = "x-rayform-quoted"

# One validator serves all sources, so each call passes its source and the values of its typed quotes through this.
_quotable: ContextVar[tuple[str | None, Collection[str | float]]] = ContextVar("quotable")


class _QuoteKeyword:
    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        self._is_set = value is True
        self._has_numbers = any(name in str(parent_schema.get("type")) for name in ("number", "integer"))
        self._is_text = parent_schema.get("type") == "string" and parent_schema.get("format") != "date"

    def validate(self, instance: Any) -> None:
        is_number = type(instance) in (int, float) and self._has_numbers
        if not self._is_set or not (is_number or isinstance(instance, str)):
            return
        source, values = _quotable.get()
        if source is None:
            raise InputError("there is no source")
        if is_number:
            if abs(instance) > sys.float_info.max or float(instance) not in values:
                raise InputError(f"{instance} must be a string that is copied from the source")
        elif (self._is_text or instance not in values) and (reason := why_no_quote(instance, source)):
            raise InputError(reason)


class JsonValidator:
    def __init__(self, document: SchemaDocument) -> None:
        # An old draft knows fewer formats, but a format that masks enforce is validated under every draft.
        formats = {} if document.draft == 2020 else {name: _format_check(name) for name in KNOWN_FORMATS}
        root, keywords = document.root, dict[str, Any]()
        if document.has_quotes:
            root, keywords = _with_quotes_annotated(root), {QUOTE_KEYWORD: _QuoteKeyword}
        try:
            self._validator = jsonschema_rs.validator_for(
                root, formats=formats, keywords=keywords, validate_formats=True, offline=True
            )
        except jsonschema_rs.ValidationError as error:
            raise malformed(error) from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ConstraintError(f"the schema is malformed: {error!s:.300}") from None

    def error(self, value: Any, source: str | None = None, quoted_values: Collection[str | float] = ()) -> str | None:
        """Return why a parsed answer is invalid, or None. `quoted_values` are its parsed quoted dates and numbers."""
        lent = _quotable.set((source, quoted_values))
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _describe(error)
        except ValueError as error:
            return f"the answer cannot be validated: {error}"
        finally:
            _quotable.reset(lent)
        return None

    def quoted_places(self, value: Any, source: str, quoted_values: Collection[str | float]) -> set[str]:
        """Return the JSON pointers of the values in a valid answer that match a subschema marked as a quote."""
        lent = _quotable.set((source, quoted_values))
        try:
            notes = self._validator.evaluate(value).annotations()
        finally:
            _quotable.reset(lent)
        return {
            note["instanceLocation"]
            for note in notes
            if isinstance(note["annotations"], dict) and _QUOTE_ANNOTATION in note["annotations"]
        }


def parse_json(text: str) -> Any:
    """Parse JSON strictly: duplicate keys, non-finite numbers and lone surrogates raise a ValueError."""
    value = _DECODER.decode(text)
    try:
        (json.dumps(value, ensure_ascii=False) if "\\u" in text else text).encode()
    except UnicodeEncodeError:
        raise InputError("a string holds a lone surrogate") from None
    return value


def _with_quotes_annotated(root: Any) -> Any:
    root = copy.deepcopy(root)
    for _, schema in list(subschemas_and_targets(root)):
        if schema.get(QUOTE_KEYWORD):
            schema[_QUOTE_ANNOTATION] = True
    return root


def _describe(error: jsonschema_rs.ValidationError) -> str:
    keyword = error.kind.name
    message = " ".join(error.message.splitlines())
    if len(message) > 300:  # The message starts with the value and ends with the reason, so keep both ends.
        message = f"{message[:100]} ... {message[-195:]}"
    return f"{keyword} fails at {pointer(error.instance_path)}: {message}".replace("\n", "\\n")


def _unique_members(members: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(members)
    if len(value) < len(members):
        keys = sorted(key for key, _ in members)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise InputError(f"the key {repeated!r:.80} appears twice in one object")
    return value


def _finite_float(spelling: str) -> float:
    if not math.isfinite(value := float(spelling)):
        raise InputError(f"{spelling:.80} is not a finite number")
    return value


@cache
def _format_check(name: str) -> Callable[[str], bool]:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_members, parse_float=_finite_float, parse_constant=_finite_float)
