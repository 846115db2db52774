"""The forms in which vLLM's offline API takes prompts, conversations and params."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from ..params import checks
from ..params.requests import ChatPrompt, Prompt, TextPrompt, TokensPrompt
from ..params.sampling import SamplingParams
from .spec.conversations import is_message, is_stored, read_conversation

PromptForm = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
ParamsForm = SamplingParams | Sequence[SamplingParams | None] | None


def read_prompts(prompts: PromptForm | Iterable[PromptForm], add_special_tokens: bool) -> list[Prompt]:
    """From one prompt or many."""
    if isinstance(prompts, str | Mapping):
        return [_read_prompt(prompts, add_special_tokens)]
    listed = checks.items("prompts", prompts)
    if listed and isinstance(listed[0], Integral):
        return [_read_tokens(listed)]
    return [_read_prompt(prompt, add_special_tokens) for prompt in listed]


def read_conversations(messages: Conversation | Iterable[Conversation], arguments: dict[str, Any]) -> list[Prompt]:
    """From one conversation or many."""
    stored = is_stored(messages)
    if isinstance(messages, Mapping) and not is_message(messages, stored=stored):
        return [_read_chat(messages, arguments, stored)]
    listed = checks.items("messages", messages)
    conversations = [messages if stored else listed] if listed and is_message(listed[0], stored=stored) else listed
    return [_read_chat(conversation, arguments, stored) for conversation in conversations]


def read_params(params: ParamsForm, count: int) -> list[SamplingParams | None]:
    """One for each of `count` prompts."""
    if isinstance(params, SamplingParams | None):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams | None) for each in params):
        checks.refuse("sampling_params", "a SamplingParams or a list of them", params)
    if len(params) != count:
        raise ValueError(f"there are {count} prompts but {len(params)} sampling_params")
    return list(params)


def refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is not supported")


def _read_prompt(prompt: object, add_special_tokens: bool) -> Prompt:
    if isinstance(prompt, str):
        return TextPrompt(str(prompt), add_special_tokens)
    if isinstance(prompt, Mapping):
        refuse_unsupported(**{str(key): prompt[key] for key in prompt.keys() - {"prompt", "prompt_token_ids"}})
        if prompt.get("prompt_token_ids") is not None:
            return _read_tokens(prompt["prompt_token_ids"])
        if isinstance(prompt.get("prompt"), str):
            return TextPrompt(str(prompt["prompt"]), add_special_tokens)
    elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
        return _read_tokens(prompt)
    forms = "text, a list of token ids, or a dict with prompt or prompt_token_ids"
    raise ValueError(f"each prompt must be {forms}, got {reprlib.repr(prompt)}")


def _read_tokens(tokens: Any) -> TokensPrompt:
    listed: list[Any] = checks.items("prompt_token_ids", tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    if not all(type(token) is int for token in listed):
        listed = [checks.integer("each token id of a prompt", token) for token in listed]
    return TokensPrompt(listed)


def _read_chat(conversation: object, arguments: dict[str, Any], stored: bool) -> ChatPrompt:
    messages: list[Any] = checks.items("each conversation", read_conversation(conversation, stored=stored))
    for message in messages:
        if not isinstance(message, dict):
            checks.refuse("each message", "a dict with a role and content", message)
    return ChatPrompt(messages, arguments)
