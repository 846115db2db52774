"""Unwraps a schema from the envelope that hosted model APIs put around it, which as a schema would allow any answer."""

from typing import Any

# OpenAI's response formats and functions, Anthropic's and MCP's tools, and Gemini's configuration.
_INNER_KEYS = frozenset(
    {
        *("response_format", "format", "json_schema", "schema", "function", "parameters"),
        *("input_schema", "inputSchema"),
        *("response_schema", "responseSchema", "response_json_schema", "responseJsonSchema"),
    }
)
_LABELS = frozenset({"type", "name", "title", "description", "strict", "response_mime_type", "responseMimeType"})
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")


def unwrapped(schema: Any) -> Any:
    """Return the schema inside any API wrappers.

    A wrapper has only metadata, such as a name, and one wrapped object.
    """
    while isinstance(schema, dict) and schema.get("type") in _WRAPPER_TYPES:
        contents = [key for key, value in schema.items() if key not in _LABELS or isinstance(value, dict)]
        if not contents and schema.get("type") == "json_object":
            return {"type": "object"}
        if len(contents) != 1 or contents[0] not in _INNER_KEYS or not isinstance(schema[contents[0]], dict):
            break
        schema = schema[contents[0]]
    return schema
