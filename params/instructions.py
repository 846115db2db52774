"""Adds instructions, such as the labels' descriptions, to a chat's system message: a token mask cannot convey them."""

from collections.abc import Sequence
from typing import Any

import msgspec

from .labels import label_name
from .requests import ChatPrompt, Prompt
from .sampling import SamplingParams


def label_instruction(labels: Sequence[Any] | dict[str, str]) -> str:
    described = labels if isinstance(labels, dict) else dict.fromkeys(map(label_name, labels), "")
    lines = (f"{label}: {description}" if description else label for label, description in described.items())
    return "\n".join(["Answer with exactly one of these:", *lines])


def with_instruction(messages: list[dict[str, Any]], instruction: str) -> list[dict[str, Any]]:
    if not messages or messages[0].get("role") != "system":
        return [{"role": "system", "content": instruction}, *messages]
    first, *rest = messages
    content, addition = first.get("content") or "", f"\n\n{instruction}"
    content = [*content, {"type": "text", "text": addition}] if isinstance(content, list) else f"{content}{addition}"
    return [first | {"content": content}, *rest]


def with_label_descriptions(prompt: Prompt, params: SamplingParams | None) -> Prompt:
    """Add the descriptions of the params' choices to a chat's system message. Other prompts stay unchanged."""
    labels = params.structured_outputs.choice if params and params.structured_outputs else None
    if not (isinstance(prompt, ChatPrompt) and isinstance(labels, dict)):
        return prompt
    messages = with_instruction(prompt.messages, label_instruction(labels))
    return msgspec.structs.replace(prompt, messages=messages, system_may_move=True)
