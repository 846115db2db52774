"""Parses prompts, conversations and sampling params in the forms that vLLM's offline API accepts."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from ...params import checks, media
from ...params.errors import InputError
from ...params.requests import ChatPrompt, Prompt, TextPrompt, TokensPrompt
from ...params.sampling import SamplingParams
from ..media.parts import split_images
from ..media.reader import listed as listed_images
from ..steps.conversations import is_message, is_stored, read_conversation

PromptForm = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
ParamsForm = SamplingParams | Sequence[SamplingParams | None] | None


# multi_modal_uuids is accepted and ignored, since images are identified by their content.
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids"}


class GivenPrompts(NamedTuple):
    prompts: list[Prompt]
    images: dict[int, list[Any]]
    """Each prompt's images as the caller gave them, by the prompt's position. They are loaded just before sending."""


def read_prompts(
    prompts: PromptForm | Iterable[PromptForm], add_special_tokens: bool, processor_options: dict[str, Any]
) -> GivenPrompts:
    """Parse one prompt or many, and collect their images without loading them."""
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    given = GivenPrompts([_read_prompt(prompt, add_special_tokens) for prompt in listed], {})
    for position, prompt in enumerate(listed):
        if isinstance(prompt, Mapping):
            own_options = media.processor_options(prompt.get("mm_processor_kwargs"))
            if images := _images_of(prompt.get("multi_modal_data")):
                given.images[position] = images
                given.prompts[position].processor_options = processor_options | own_options
    return given


def read_conversations(
    messages: Conversation | Iterable[Conversation], arguments: dict[str, Any], processor_options: dict[str, Any]
) -> GivenPrompts:
    """Parse one conversation or many into chat prompts, and collect their images without loading them."""
    stored = is_stored(messages)
    conversations: list[Any] = [messages]
    if not isinstance(messages, Mapping) or is_message(messages, stored=stored):
        listed = checks.items("messages", messages)
        is_one = listed and is_message(listed[0], stored=stored)
        conversations = [messages if stored else listed] if is_one else listed
    given = GivenPrompts([], {})
    for position, conversation in enumerate(conversations):
        turns, images = split_images(_read_messages(conversation, stored))
        given.prompts.append(ChatPrompt(turns, arguments, processor_options=processor_options if images else {}))
        if images:
            given.images[position] = images
    return given


def read_params(params: ParamsForm, count: int) -> list[SamplingParams | None]:
    """Validate `sampling_params`, and return a `SamplingParams` or None for each of `count` prompts."""
    if isinstance(params, SamplingParams | None):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams | None) for each in params):
        checks.refuse("sampling_params", "a SamplingParams or a list of them", params)
    if len(params) != count:
        raise InputError(f"there are {count} prompts but {len(params)} sampling_params")
    return list(params)


def refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name} is not supported")


def _read_prompt(prompt: object, add_special_tokens: bool) -> Prompt:
    if isinstance(prompt, str):
        return TextPrompt(str(prompt), add_special_tokens)
    if isinstance(prompt, Mapping):
        refuse_unsupported(**{str(key): prompt[key] for key in prompt.keys() - _PROMPT_KEYS})
        if prompt.get("prompt_token_ids") is not None:
            return _read_tokens(prompt["prompt_token_ids"])
        if isinstance(prompt.get("prompt"), str):
            return TextPrompt(str(prompt["prompt"]), add_special_tokens)
    elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
        return _read_tokens(prompt)
    forms = "text, a list of token ids, or a dict with prompt or prompt_token_ids"
    raise InputError(f"each prompt must be {forms}, got {reprlib.repr(prompt)}")


def _images_of(data: object) -> list[Any]:
    if data is None:
        return []
    if not isinstance(data, Mapping):
        checks.refuse("multi_modal_data", 'a dict such as {"image": image}', data)
    refuse_unsupported(**{f"multi_modal_data[{kind!r}]": data[kind] for kind in data.keys() - {"image"}})
    return listed_images(data["image"]) if "image" in data else []


def _read_tokens(tokens: Any) -> TokensPrompt:
    listed: list[Any] = checks.items("prompt_token_ids", tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    if not all(type(token) is int for token in listed):
        listed = [checks.integer("each token id of a prompt", token) for token in listed]
    return TokensPrompt(listed)


def _read_messages(conversation: object, stored: bool) -> list[dict[str, Any]]:
    messages: list[Any] = checks.items("each conversation", read_conversation(conversation, stored=stored))
    for message in messages:
        if not isinstance(message, dict):
            checks.refuse("each message", "a dict with a role and content", message)
    return messages
