"""The check of a finished JSON answer against the user's own schema."""

import json
import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import jsonschema_rs

from ....params.structured import ConstraintError
from .document import Document, malformed
from .formats import KNOWN_FORMATS
from .paths import pointer


class JsonValidator:
    def __init__(self, document: Document) -> None:
        # An old draft knows fewer formats, but a format that masks enforce is validated under every draft.
        formats = {} if document.draft == 2020 else {name: _format_check(name) for name in KNOWN_FORMATS}
        try:
            self._validator = jsonschema_rs.validator_for(
                document.root, formats=formats, validate_formats=True, offline=True
            )
        except jsonschema_rs.ValidationError as error:
            raise malformed(error) from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ConstraintError(f"the schema is malformed: {error!s:.300}") from None

    def error(self, text: str) -> str | None:
        try:
            value = parse_json(text)
        except (ValueError, RecursionError) as error:
            return f"the answer is not valid JSON: {error}"
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _describe(error)
        except ValueError as error:
            return f"the answer cannot be validated: {error}"
        return None


def parse_json(text: str) -> Any:
    """Refuses what `json.loads` would let through changed or unfit to store."""
    value = _DECODER.decode(text)
    try:
        (json.dumps(value, ensure_ascii=False) if "\\u" in text else text).encode()
    except UnicodeEncodeError:
        raise ValueError("a string holds a lone surrogate") from None
    return value


def _describe(error: jsonschema_rs.ValidationError) -> str:
    keyword = error.kind.name
    message = " ".join(error.message.splitlines())
    if len(message) > 300:  # It quotes the value first and gives the reason last.
        message = f"{message[:100]} ... {message[-195:]}"
    return f"{keyword} fails at {pointer(error.instance_path)}: {message}".replace("\n", "\\n")


def _unique_members(members: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(members)
    if len(value) < len(members):
        keys = sorted(key for key, _ in members)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise ValueError(f"the key {repeated!r:.80} appears twice in one object")
    return value


def _finite_float(spelling: str) -> float:
    if not math.isfinite(value := float(spelling)):
        raise ValueError(f"{spelling:.80} is not a finite number")
    return value


@cache
def _format_check(name: str) -> Callable[[str], bool]:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_members, parse_float=_finite_float, parse_constant=_finite_float)
