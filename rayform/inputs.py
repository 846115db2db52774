"""The names that scripts import from `vllm.inputs`. Each is a plain dict when it is called."""

from typing import NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The tokens take its place."""


PromptType = str | list[int] | TextPrompt | TokensPrompt
