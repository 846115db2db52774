"""Tokenizes the texts of pooling requests."""

import functools
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from ....params.errors import InputError
from ....params.pooling import PoolingParams
from ....params.requests import Prompt, TextPrompt, TokensPrompt
from .recipe import Recipe

CHARACTERS_PER_TOKEN = 256
"""The most characters read per token that fits, since tokenizing takes a hundred times a text's memory."""
_REMEDY = "set truncate_prompt_tokens to -1 to use only its start"


class EncodedText(NamedTuple):
    tokens: list[int]
    types: list[int]
    """For each token, which text of a pair it belongs to."""
    unpooled: int = 0
    """How many tokens at the start the pooling leaves out."""


class TextEncoder:
    """Tokenizes as sentence-transformers does, but truncates only when asked. Several threads may share one."""

    def __init__(self, tokenizer: Any, recipe: Recipe, vocab_size: int, max_length: int) -> None:
        self._tokenizer, self._recipe, self._vocab_size, self._max_length = tokenizer, recipe, vocab_size, max_length
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._whole = self._new_backend(None)
        self._truncating = functools.lru_cache(4)(self._new_backend)

    def encode(self, prompt: Prompt, params: PoolingParams) -> EncodedText:
        """Tokenize a prompt. One that is empty, or too long and not to be truncated, is an InputError."""
        keep = self._max_length if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if keep and keep > self._max_length:
            raise InputError(f"truncate_prompt_tokens is {keep}, but the model takes {self._max_length} tokens")
        if prompt.images or not isinstance(prompt, TextPrompt | TokensPrompt):
            raise InputError(f"{params.task} takes only text or token ids")
        if isinstance(prompt, TextPrompt):
            text = self._encode_text(prompt, self._recipe.prompt(params), keep)
        else:
            text = EncodedText(tokens := prompt.token_ids[:keep], [0] * len(tokens))
        if len(text.tokens) <= text.unpooled:
            raise InputError("the text is empty")
        if len(text.tokens) > self._max_length:
            raise InputError(
                f"the text has {len(text.tokens)} tokens, and the model takes {self._max_length}; {_REMEDY}"
            )
        if not 0 <= min(text.tokens) <= max(text.tokens) < self._vocab_size:
            raise InputError(f"the text has a token id outside the vocabulary of {self._vocab_size} tokens")
        return text

    def _encode_text(self, prompt: TextPrompt, prefix: str, keep: int | None) -> EncodedText:
        parts = [prefix + prompt.text] if prompt.pair is None else [prefix + prompt.text, prompt.pair]
        most = CHARACTERS_PER_TOKEN * self._max_length
        if not keep and (length := max(map(len, parts))) > most:
            raise InputError(
                f"the text has {length} characters, and the model takes {self._max_length} tokens; {_REMEDY}"
            )
        parts = [part[:most] for part in parts]
        encoding = self._tokenize(self._whole, parts, prompt.add_special_tokens)
        if keep and len(encoding) > keep:
            if prompt.add_special_tokens and keep <= self._whole.num_special_tokens_to_add(len(parts) == 2):
                raise InputError(f"truncate_prompt_tokens is {keep}, which the model's special tokens already fill")
            encoding = self._tokenize(self._truncating(keep), parts, prompt.add_special_tokens)
        unpooled = 0
        if prefix and not self._recipe.pools_prompt:
            own = self._tokenize(self._whole, [prefix], prompt.add_special_tokens)
            unpooled = len(own) - own.special_tokens_mask[-1]
        return EncodedText(encoding.ids, encoding.type_ids if self._has_types else [0] * len(encoding), unpooled)

    def _tokenize(self, backend: Tokenizer, parts: list[str], add_special_tokens: bool) -> Any:
        parts = [part.lower() for part in parts] if self._recipe.lowercases else parts
        # The batch call releases the GIL, and skips the offsets that nobody reads.
        one = parts[0] if len(parts) == 1 else tuple(parts)
        return backend.encode_batch_fast([one], add_special_tokens=add_special_tokens)[0]

    def _new_backend(self, keep: int | None) -> Tokenizer:
        backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        if keep:
            backend.enable_truncation(keep)
        return backend
