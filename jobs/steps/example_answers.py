"""Formats a few-shot example's answer as constrained decoding would write it, and refuses an invalid one."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
from tokenizers import Tokenizer, models

from ...actors.grammar.answers import JsonChecker
from ...actors.grammar.compiler import compile_grammar
from ...actors.grammar.constraint import Constraint
from ...actors.grammar.schema.checking.validator import parse_json
from ...actors.grammar.schema.reading.document import SchemaDocument
from ...actors.grammar.schema.reading.paths import Path
from ...actors.grammar.vocabulary import Vocabulary
from ...params.errors import InputError
from ...params.spelling import suggestion
from ...params.structured import StructuredOutputsParams
from ..sources.cells import value_text, without_nulls

_BRANCHES = ("allOf", "anyOf", "oneOf")


class AnswerSpeller:
    """Validates few-shot answers against a constraint and formats them as text, without a model or tokenizer."""

    def __init__(self, constraint: StructuredOutputsParams | None) -> None:
        self._constraint = constraint
        self._checker = JsonChecker(constraint) if constraint is not None and constraint.is_json else None
        self._common_source = None if constraint is None else constraint.source
        self.needs_source = self._checker is not None and self._checker.has_quotes and self._common_source is None

    def spell(self, answer: Any, source: str | None) -> str:
        constraint = self._constraint
        if self._checker is not None:
            return self._json(self._checker, answer, source if self.needs_source else self._common_source)
        text = value_text("answer", answer)
        if constraint is not None and constraint.choice is not None:
            if text not in constraint.labels():
                raise InputError(f"its answer {text!r:.80} is not a choice; {suggestion(text, constraint.labels())}")
        elif constraint is not None and (error := self._over_bytes.error(text)):
            raise InputError(error)
        return text

    def _json(self, checker: JsonChecker, answer: Any, source: str | None) -> str:
        errors = []
        for value in _readings(answer):
            ordered = _in_schema_order(value, self._document, [()])
            text = json.dumps(checker.with_spellings(ordered, source), ensure_ascii=False)
            if (error := checker.error(text, source)) is None:
                return text
            errors.append(error)
        raise InputError(f"its answer is not valid: {errors[0]}")

    @cached_property
    def _document(self) -> SchemaDocument:
        assert self._constraint is not None
        return SchemaDocument(self._constraint.schema())

    @cached_property
    def _over_bytes(self) -> Constraint:
        """The regex or grammar constraint, compiled for a vocabulary of single bytes so that it needs no tokenizer."""
        assert self._constraint is not None
        tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
        vocabulary = Vocabulary([bytes([byte]) for byte in range(256)], tokenizer.to_str(), "single bytes")
        return Constraint(compile_grammar(self._constraint, vocabulary), vocabulary)


def _readings(answer: Any) -> Iterator[Any]:
    """Yield the JSON values that an example's answer could mean, the likeliest first."""
    if isinstance(answer, str):
        try:
            yield parse_json(answer)
        except ValueError as error:
            if answer.lstrip().startswith(("{", "[")):
                yield answer  # A quote may start with a bracket. If it is not one, report the broken JSON.
                raise InputError(f"its answer is not valid JSON: {error}") from None
        yield answer
    elif hasattr(answer, "model_dump"):
        yield answer.model_dump(mode="json", by_alias=True)
    else:
        yield (value := msgspec.to_builtins(answer, str_keys=True))
        yield without_nulls(value)


def _in_schema_order(value: Any, document: SchemaDocument, places: list[Path]) -> Any:
    """Reorder a value's keys as the schema lists them, since constrained decoding allows only that order."""
    schemas = schemas_at(document, places) if isinstance(value, dict | list | tuple) else {}
    if isinstance(value, list | tuple):
        items = [(*place, "items") for place, schema in schemas.items() if "items" in schema]
        return [_in_schema_order(item, document, items) for item in value]
    if not isinstance(value, dict):
        return value
    members: dict[str, list[Path]] = {}
    for place, schema in schemas.items():
        for key in schema.get("properties", ()):
            members.setdefault(key, []).append((*place, "properties", key))
    return {
        key: _in_schema_order(value[key], document, members.get(key, [])) for key in members | value if key in value
    }


def schemas_at(document: SchemaDocument, places: list[Path]) -> dict[Path, dict[str, Any]]:
    """Return the subschemas at `places` by path, with the targets of their `$ref`, `allOf`, `anyOf` and `oneOf`."""
    found: dict[Path, dict[str, Any]] = {}
    pending = places[::-1]
    while pending:
        if (place := pending.pop()) not in found and isinstance(schema := document.at(place), dict):
            found[place] = schema
            target = document.resolve(schema["$ref"], place) if "$ref" in schema else None
            branches = [(*place, key, at) for key in _BRANCHES for at in range(len(schema.get(key, ())))]
            pending += reversed(branches if target is None else [target, *branches])
    return found
