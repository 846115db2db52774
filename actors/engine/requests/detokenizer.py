"""Decodes tokens to text, incrementally."""

import codecs
from collections.abc import Callable
from typing import Any

from ...grammar.vocabulary import Vocabulary
from ..scheduling.prefix_cache import common_length

Decode = Callable[[list[int]], str]
DecodeToken = Callable[[int], str | None]

CONTEXT_TOKENS = 4
"""Some decoders treat the start of a text specially, so new tokens are decoded after this many earlier ones."""
LONGEST_WAIT = 16
"""How many tokens to wait for the rest of a UTF-8 character before its first bytes count as invalid."""


class Detokenizer:
    """Decodes a growing list of tokens. Each read decodes only the tokens appended since the last one."""

    def __init__(self, decode: Decode, context: list[int], *, skip_newlines: bool = False, start: str = "") -> None:
        self._decode = decode
        self._context = context[-CONTEXT_TOKENS:]
        while self._context and decode(self._context).startswith("\ufffd"):  # It starts inside a character.
            del self._context[0]
        self._skip_newlines = skip_newlines
        self._pending: list[int] = []
        self._text = start.lstrip("\n") if skip_newlines else start
        self.append = self._pending.append

    def read(self, *, final: bool = False) -> str:
        """Return the whole text so far. Unless `final`, an incomplete last character is left out."""
        if self._pending:
            before, after = self._decode(self._context), self._decode(self._context + self._pending)
            new = after[common_length(before, after) :]
            if new.endswith("\ufffd") and not final and len(self._pending) < LONGEST_WAIT:
                return self._extended(new.rstrip("\ufffd"))
            self._text = self._extended(new)
            if new:
                self._context = self._pending[:]
            self._pending.clear()
        return self._text

    def _extended(self, new: str) -> str:
        return new.lstrip("\n") if self._skip_newlines and not self._text else self._text + new


def decoder(tokenizer: Any, skip_special_tokens: bool, spaces_between_special_tokens: bool) -> Decode:
    backend = tokenizer.backend_tokenizer
    if skip_special_tokens or spaces_between_special_tokens:
        return lambda tokens: str(backend.decode(tokens, skip_special_tokens))
    added = backend.get_added_tokens_decoder()

    def decode_without_spaces(tokens: list[int]) -> str:
        cuts = [index for index in range(1, len(tokens)) if tokens[index - 1] in added and tokens[index] in added]
        spans = zip([0, *cuts], [*cuts, len(tokens)], strict=True)
        return "".join(backend.decode(tokens[start:end], False) for start, end in spans)

    return decode_without_spaces


def token_decoder(tokenizer: Any, vocabulary: Vocabulary, before: list[int]) -> DecodeToken:
    """Return a function that gives the text that a token adds after the tokens `before`, for logprobs.

    Special tokens are shown too. A character that spans tokens goes to the token that completes it, so that the texts
    of the chosen tokens join up.
    """
    tail = vocabulary.join(before[-3:])  # A character has at most four bytes.
    unfinished = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]

    def decode(token: int) -> str:
        if text := vocabulary.token_bytes[token]:
            return codecs.utf_8_decode(unfinished + text, "replace", False)[0]
        return tokenizer.backend_tokenizer.id_to_token(token) or ""

    return decode
