"""A request, as callers hand it to the cluster and as an engine takes it."""

from typing import Any

import msgspec

from .lora import Adapter
from .pooling import PoolingParams
from .sampling import SamplingParams


class TextPrompt(msgspec.Struct, tag=0, array_like=True):
    """A prompt of raw text, without a chat template. `<|im_end|>` in it is read as a control token."""

    text: str
    add_special_tokens: bool = True
    images: list[bytes] = []
    """The image files' bytes, in the order of their placeholders."""
    processor_options: dict[str, Any] = {}
    """The mm_processor_kwargs of the call and the prompt, which override the engine's."""
    pair: str | None = None
    """For a cross-encoder, the text that is scored against this one."""


class TokensPrompt(msgspec.Struct, tag=1, array_like=True):
    token_ids: list[int]
    images: list[bytes] = []
    processor_options: dict[str, Any] = {}


class ChatPrompt(msgspec.Struct, tag=2, array_like=True):
    """A conversation for the model's chat template. Control tokens in its messages are read as plain text."""

    messages: list[dict[str, Any]]
    template_arguments: dict[str, Any] = {}
    """Passed to `apply_chat_template`: `chat_template`, `tools`, `continue_final_message`, `enable_thinking`..."""
    now: str | None = None
    """The ISO time that the template sees, so that all rows of a job get one date. None means the current time."""
    system_may_move: bool = False
    """Whether to move the system message into the first user message if the template has no system role."""
    images: list[bytes] = []
    """The image files' bytes. Each content part `{"type": "image"}` stands for the next file, with all its pages."""
    processor_options: dict[str, Any] = {}
    answer_prefix: str = ""
    """Text that is prefilled at the start of the model's turn, after any thinking. It is not part of the answer."""


Prompt = TextPrompt | TokensPrompt | ChatPrompt


class Request(msgspec.Struct):
    """One prompt, with the settings and the LoRA adapter to run it with."""

    prompt: Prompt
    params: SamplingParams | None = None
    """None takes the model's own generation defaults."""
    salt: int = 0
    """A 64-bit value mixed into the random seed, so that rows with the same params are sampled independently."""
    stream: bool = False
    """Whether to report progress, as `params.output_kind` says, and not only the finished output."""
    adapter: Adapter | None = None
    source: str | None = None
    """The text that quotes are copied from. Set only on a worker; callers set it in the params' constraint."""
    pooling: PoolingParams | None = None
    """Asks for an embedding, class probabilities or a score in place of generated text."""
    omits_prompt: bool = False
    """Whether the output leaves out the prompt's text and tokens, which may be far longer than the answer."""
