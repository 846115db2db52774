"""The names that scripts import from `vllm.inputs`. Each is a plain dict when it is called."""

from typing import Any, NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    """A text prompt for `LLM.generate`, optionally with images.

    Attributes:
        prompt: The text, with the model's image placeholder once for each image or page.
        multi_modal_data: The images, as `{"image": image_or_list}`.
        mm_processor_kwargs: Options for the image processor, which override the engine's.

    Example:
        >>> llm.generate(TextPrompt(prompt="The capital of France is"))
    """

    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    """An already tokenized prompt for `LLM.generate`, optionally with images.

    Attributes:
        prompt_token_ids: The prompt's token ids.
        multi_modal_data: The images, as `{"image": image_or_list}`.
        mm_processor_kwargs: Options for the image processor, which override the engine's.

    Example:
        >>> llm.generate(TokensPrompt(prompt_token_ids=llm.get_tokenizer().encode("Hello")))
    """

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Ignored: the token ids are used in its place."""
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


PromptType = str | list[int] | TextPrompt | TokensPrompt
