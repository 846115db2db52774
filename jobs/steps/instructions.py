"""Describes a constraint in words for the system message, since token masks alone tell the model nothing."""

import json
from typing import Any

from ...actors.grammar.schema.reading.paths import pointer, subschemas_and_targets
from ...params.instructions import label_instruction
from ...params.quote import QUOTE_KEYWORD
from ...params.structured import StructuredOutputsParams


def has_descriptions(constraint: StructuredOutputsParams | None) -> bool:
    return constraint is not None and isinstance(constraint.choice, dict)


def instruction_of(constraint: StructuredOutputsParams) -> str:
    """Return the text that tells the model what its answer must look like."""
    if constraint.is_json:
        return _json_instruction(constraint.schema())
    if constraint.choice is not None:
        return label_instruction(constraint.choice)
    if constraint.regex is not None:
        return f"Answer with text that matches this regular expression:\n{constraint.regex}"
    return f"Answer with text that follows this grammar:\n{constraint.grammar}"


def plain_dates(schema: Any) -> list[str]:
    """Return the JSON pointers of a schema's date fields that are not quotes."""
    parts = dict(subschemas_and_targets(schema))
    return [
        pointer(path)
        for path, part in parts.items()
        if part.get("format") == "date"
        and not (part.get(QUOTE_KEYWORD) or (path[-2:-1] == ("anyOf",) and parts[path[:-2]].get(QUOTE_KEYWORD)))
    ]


def _json_instruction(schema: Any) -> str:
    shown, notes = json.loads(json.dumps(schema)), ["Write dates as YYYY-MM-DD."] * bool(plain_dates(schema))
    if typed := [part for _, part in subschemas_and_targets(shown) if _is_typed_quote(part)]:
        # The schema describes their values, and the model writes their spellings.
        for part in typed:
            part.update(type="string", format=f"{part.get('format', part['type'])} as in the text")
        notes.append(f"Copy each value with {QUOTE_KEYWORD} exactly as the text spells it.")
    return "\n".join(["Answer with JSON that fits this schema:", json.dumps(shown, ensure_ascii=False), *notes])


def _is_typed_quote(part: dict[str, Any]) -> bool:
    is_date = part.get("type") == "string" and part.get("format") == "date"
    return bool(part.get(QUOTE_KEYWORD)) and (is_date or part.get("type") in ("number", "integer"))
