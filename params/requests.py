"""A request, as callers hand it to the cluster and as an engine takes it."""

from typing import Any

import msgspec

from .lora import Adapter
from .pooling import PoolingParams
from .sampling import SamplingParams


class TextPrompt(msgspec.Struct, tag=0, array_like=True):
    """Text as the model sees it, so that `<|im_end|>` in it is a control token."""

    text: str
    add_special_tokens: bool = True
    images: list[bytes] = []
    """Encoded files, in the order of their placeholders."""
    processor_options: dict[str, Any] = {}
    """The call's and the prompt's mm_processor_kwargs, which go over the engine's."""
    pair: str | None = None
    """For a cross-encoder, the text that is scored against this one."""


class TokensPrompt(msgspec.Struct, tag=1, array_like=True):
    token_ids: list[int]
    images: list[bytes] = []
    processor_options: dict[str, Any] = {}


class ChatPrompt(msgspec.Struct, tag=2, array_like=True):
    """A conversation for the model's chat template. The text of its messages stays text."""

    messages: list[dict[str, Any]]
    template_arguments: dict[str, Any] = {}
    """Passed to `apply_chat_template`: `chat_template`, `tools`, `continue_final_message`, `enable_thinking`..."""
    now: str | None = None
    """The time that the template sees, in ISO format, so that all rows of a job get one date. None is the clock's."""
    system_may_move: bool = False
    """If the template has no system role, the first message goes before the user's first, and is not lost."""
    images: list[bytes] = []
    """Each content part `{"type": "image"}` stands for the next of these files, with all its pages."""
    processor_options: dict[str, Any] = {}
    answer_prefix: str = ""
    """Text that starts the model's turn, after any thinking. It is no part of the answer."""


Prompt = TextPrompt | TokensPrompt | ChatPrompt


class Request(msgspec.Struct):
    prompt: Prompt
    params: SamplingParams | None = None
    """None takes the model's own generation defaults."""
    salt: int = 0
    """Mixed into the seed, so that rows with the same params do not share their noise. It fits 64 bits."""
    stream: bool = False
    """Report progress by `params.output_kind`. Otherwise only the finished output is reported."""
    adapter: Adapter | None = None
    source: str | None = None
    """On a worker, the text that its quotes are copied from. A caller sets that in the params' constraint."""
    pooling: PoolingParams | None = None
    """Asks a pooling model for the prompt's vector, in place of generated text. It names its task."""
