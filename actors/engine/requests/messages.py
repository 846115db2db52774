"""Converts a conversation in OpenAI's format to what chat templates expect."""

import contextlib
import json
from typing import Any

from ....params.errors import InputError

Message = dict[str, Any]
Content = str | list[dict[str, str]]

IMAGE_PART = {"type": "image"}


def read_message(index: int, message: Message) -> Message:
    """Validate a message and normalize it as vLLM does: no null fields, and string content unless it has images."""
    if not isinstance(message.get("role"), str):
        raise InputError(f"message {index} has no role")
    message = {field: value for field, value in message.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise InputError(f"the tool_calls of message {index} must be a list of dicts, got {calls!r:.80}")
        message["tool_calls"] = calls
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        message = {"reasoning": reasoning, "reasoning_content": reasoning} | message  # Templates read one or the other.
    return message | {"content": read_content(index, message.get("content", "" if calls else None))}


def read_content(index: int, content: Any) -> Content:
    """Return a message's content as one string, or as text and image parts if it has images."""
    if isinstance(content, list) and IMAGE_PART in content:
        return [part if part == IMAGE_PART else _text_part(_read_part(index, part)) for part in content]
    if isinstance(content, list):
        return "\n".join(_read_part(index, part) for part in content)
    if not isinstance(content, str):
        raise InputError(f"the content of message {index} must be text, got {content!r:.80}")
    return content


def as_parts(content: Content) -> list[dict[str, str]]:
    return [_text_part(content)] if isinstance(content, str) else content


def with_parsed_arguments(message: Message) -> Message:
    """Return the message with its tool calls' arguments parsed: OpenAI sends JSON text, and templates need dicts."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_with_parsed_arguments(call) for call in message["tool_calls"]]}


def without_system_role(messages: list[Message]) -> list[Message]:
    """Return the conversation with its leading system message moved to the start of the first user message."""
    system, *rest = messages
    for place, message in enumerate(rest):
        if message["role"] == "user":
            lead, content = f"{system['content']}\n\n", message["content"]
            content = lead + content if isinstance(content, str) else [_text_part(lead), *content]
            rest[place] = message | {"content": content}
            return rest
    return [system | {"role": "user"}, *rest]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _read_part(index: int, part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise InputError(f"message {index} has a part of type {kind}, but only text and images are supported")
    return text


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function := call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(function)}
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # A model may have written it. Some templates take text.
            arguments = json.loads(arguments) or {}
    return call | {"arguments": arguments}
