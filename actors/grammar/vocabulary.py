"""Maps a tokenizer's tokens to their bytes, and bytes back to tokens."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ...params.structured import ConstraintError

# Control tokens such as Qwen3's <think> are added tokens that are not flagged as special.
_CONTROL_LIKE = re.compile(r"<.+>|\[.+\]")
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_vocabularies: WeakKeyDictionary[Any, dict[tuple[int, int], "Vocabulary"]] = WeakKeyDictionary()


class Vocabulary:
    """The bytes of a tokenizer's tokens, and an encoder for forced text.

    It can be pickled and needs no transformers.
    """

    def __init__(self, token_bytes: list[bytes], encoder_json: str, key: str) -> None:
        self.token_bytes = token_bytes
        """Each token's text. It is empty for special, control and padding tokens, which no mask allows."""
        self.size = len(token_bytes)
        self.mask_words = (self.size + 31) // 32
        self.key = key
        """A hash of the vocabulary that is the same in every process."""
        self._encoder_json = encoder_json

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, size: int | None = None) -> "Vocabulary":
        """Return the cached vocabulary of a transformers fast tokenizer. `size` is the width of the model's logits."""
        known = _vocabularies.setdefault(tokenizer, {})
        variant = size or 0, len(tokenizer)
        if variant not in known:
            description = json.loads(tokenizer.backend_tokenizer.to_str())
            token_bytes = _read_token_bytes(tokenizer, description, size)
            encoder_json = json.dumps(_for_continuations(description))
            key = hashlib.sha256(f"{token_bytes}{encoder_json}".encode()).hexdigest()[:32]
            known[variant] = cls(token_bytes, encoder_json, key)
        return known[variant]

    def __reduce__(self) -> tuple[type["Vocabulary"], tuple[list[bytes], str, str]]:
        return Vocabulary, (self.token_bytes, self._encoder_json, self.key)

    def join(self, token_ids: Iterable[int]) -> bytes:
        return b"".join([self.token_bytes[token] for token in token_ids])

    def decode(self, token_ids: Iterable[int]) -> str:
        """Decode tokens by joining their bytes, which gives exactly the text that the masks checked."""
        return self.join(token_ids).decode(errors="replace")

    def spell(self, text: bytes) -> list[int] | None:
        """Encode `text` as the tokenizer would, or in the fewest tokens if that is lossy.

        Return None if neither works.
        """
        tokens: list[int] = self._encoder.encode(text.decode(errors="ignore"), add_special_tokens=False).ids
        if all(token < self.size and self.token_bytes[token] for token in tokens) and self.join(tokens) == text:
            return tokens
        return self.spell_shortest(text)

    def spell_shortest(self, text: bytes) -> list[int] | None:
        """Encode `text` in the fewest tokens, or return None if it has a byte that no token covers."""
        best = {0: (0, 0, 0)}  # For each prefix: its count of tokens, where its last token starts, and that token.
        for start in range(len(text)):
            if start in best:
                for end, token in self._tokens_at(text, start):
                    if end not in best or best[start][0] + 1 < best[end][0]:
                        best[end] = best[start][0] + 1, start, token
        if (end := len(text)) not in best:
            return None
        tokens = []
        while end:
            _, end, token = best[end]
            tokens.append(token)
        return tokens[::-1]

    def extensions(self, prefix: bytes) -> NDArray[np.int32]:
        """Return the tokens that start with `prefix` and are longer than it."""
        texts = self.sorted_texts
        return self.sorted_ids[bisect_right(texts, prefix) : bisect_left(texts, prefix + b"\xff")]

    def begins_token(self, prefix: bytes) -> bool:
        index = bisect_left(self.sorted_texts, prefix)
        return index < len(self.sorted_texts) and self.sorted_texts[index].startswith(prefix)

    @cached_property
    def token_of(self) -> dict[bytes, int]:
        """The token for each text. Of duplicates the last wins, which prefers a piece to a byte-fallback token."""
        return {text: token for token, text in enumerate(self.token_bytes) if text}

    @cached_property
    def sorted_ids(self) -> NDArray[np.int32]:
        """The ids of the tokens that have text, sorted by their text."""
        tokens = (token for token, text in enumerate(self.token_bytes) if text)
        return np.array(sorted(tokens, key=self.token_bytes.__getitem__), np.int32)

    @cached_property
    def sorted_texts(self) -> list[bytes]:
        return [self.token_bytes[token] for token in self.sorted_ids.tolist()]

    @cached_property
    def _encoder(self) -> Any:
        return Tokenizer.from_str(self._encoder_json)

    def _tokens_at(self, text: bytes, start: int) -> Iterator[tuple[int, int]]:
        for end in range(start + 1, len(text) + 1):
            if (token := self.token_of.get(text[start:end])) is not None:
                yield end, token
            elif not self.begins_token(text[start:end]):
                return


def _read_token_bytes(tokenizer: Any, description: dict[str, Any], size: int | None) -> list[bytes]:
    read_piece = _piece_reader(description["decoder"])
    texts = {token: read_piece(piece) for piece, token in tokenizer.backend_tokenizer.get_vocab(False).items()}
    for added in description["added_tokens"]:
        if added["special"] or _CONTROL_LIKE.fullmatch(added["content"]):
            texts[added["id"]] = b""
        else:
            texts.setdefault(added["id"], added["content"].encode())
    texts.update(dict.fromkeys(tokenizer.all_special_ids, b""))
    return [texts.get(token, b"") for token in range(size or max(texts) + 1)]


def _piece_reader(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    """Return a function that converts a vocabulary piece to bytes, for a byte-level BPE or SentencePiece decoder."""
    steps = {step["type"]: step for step in _steps(decoder)}
    if "ByteLevel" in steps:
        # Printable bytes stand for themselves, and the others take the code points from 256 up.
        printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
        stand_ins = dict(enumerate(sorted(set(range(256)) - printable), start=256))
        return lambda piece: piece.translate(stand_ins).encode("latin-1", errors="ignore")
    if not steps.keys() & {"Metaspace", "Replace", "ByteFallback"}:
        raise ConstraintError("constraints need a byte-level BPE or SentencePiece tokenizer")
    space = steps.get("Metaspace", {}).get("replacement", "▁")

    def read_sentencepiece(piece: str) -> bytes:
        byte = _BYTE_FALLBACK.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(space, " ").encode()

    return read_sentencepiece


def _for_continuations(description: dict[str, Any]) -> dict[str, Any]:
    """Change a tokenizer's description to encode mid-text: no leading space, truncation, padding or special tokens."""
    for step in [*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])]:
        if step["type"] == "Prepend":
            step.clear()
            step.update(type="Sequence", normalizers=[])
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    return description | {"truncation": None, "padding": None, "post_processor": None}


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    parts = stage.get("decoders") or stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]
