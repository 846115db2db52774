"""Finds a tokenizer's control tokens, and keeps users' text from being tokenized as one (token injection)."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import Tokenizer

TAG = re.compile(r"<[^<>]+>|\[[^][]+\]")
_MARKUP = re.compile(r"[|\uff5c]|think|tool|function|arg_|(start|end|begin)_of_", re.IGNORECASE)


def chat_templates(tokenizer: Any) -> str:
    """Return the source of all the tokenizer's chat templates, joined by newlines."""
    templates = tokenizer.chat_template or ""
    return "\n".join(templates.values()) if isinstance(templates, dict) else str(templates)


def control_tokens(tokenizer: Any, other_template: str = "") -> dict[str, int]:
    """Return the id of each control token: special tokens, and added tags that a chat template writes or that are named
    like markup.

    The special flag is not enough: Qwen3's <think> lacks it, and so does Gemma's <table>, which is only text.
    """
    templates = chat_templates(tokenizer) + other_template
    return {
        entry.content: token
        for token, entry in tokenizer.added_tokens_decoder.items()
        if entry.special
        or (TAG.fullmatch(entry.content) and (entry.content in templates or _MARKUP.search(entry.content)))
    }


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Escaper:
    """Replaces control tokens in users' text by stand-ins, so that after templating they tokenize as plain text."""

    def __init__(self, backend: Any, controls: Iterable[str]) -> None:
        self._backend = backend
        self._controls = sorted(controls)
        self._any_control = any_of(self._controls)
        special = (entry.content for entry in backend.get_added_tokens_decoder().values() if entry.special)
        self._any_special = any_of(special)
        # Digits come through a template's filters, such as `upper` and `tojson`, as they are.
        self._mark = f"{secrets.randbits(64):020}"
        self._stand_ins = {control: f"{self._mark}{place}_" for place, control in enumerate(self._controls)}

    def escape(self, value: Any) -> Any:
        """Replace control tokens by stand-ins in every string of a JSON value, keys included."""
        if isinstance(value, str):
            return self._any_control.sub(self._stand_in, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def join_split_controls(self, parts: list[dict[str, str]]) -> list[dict[str, str]]:
        """Join neighbouring text parts that spell a control token together, so that `escape` sees it whole."""
        joined: list[dict[str, str]] = []
        for is_text, group in itertools.groupby(parts, lambda part: "text" in part):
            run = list(group)
            # A template may trim each part.
            if is_text and self._any_control.search("".join(part["text"].strip() for part in run)):
                run = [run[0] | {"text": "".join(part["text"] for part in run)}]
            joined += run
        return joined

    def escape_special(self, text: str) -> str:
        """Replace only special tokens by stand-ins, and leave markup such as <think>."""
        return self._any_special.sub(self._stand_in, text)

    def unescape(self, text: str) -> str:
        return re.sub(f"{self._mark}([0-9]+)_", lambda found: self._controls[int(found[1])], text)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a rendered template so that its own control tokens stay tokens and escaped ones become text.

        The template's control tokens get secret names, and a tokenizer that knows only those names reads the text.
        """
        renamed = self._any_control.sub(lambda found: self._secret_name(found[0]), text)
        return self._secret_encoder(self.unescape(renamed), add_special_tokens)

    def _stand_in(self, found: re.Match[str]) -> str:
        return self._stand_ins[found[0]]

    def _secret_name(self, control: str) -> str:
        return f"\x00{self._mark[::-1]}{control}"

    @functools.cached_property
    def _secret_encoder(self) -> Callable[[str, bool], list[int]]:
        description = json.loads(self._backend.to_str())
        true_ids = {}
        for token in description["added_tokens"]:
            if token["content"] in self._stand_ins:
                token["content"] = self._secret_name(token["content"])
            true_ids[token["content"]] = token["id"]
        description["post_processor"] = None  # It inserts the original ids, which may mean other tokens here.
        backend = Tokenizer.from_str(json.dumps(description))
        to_true_id = {backend.token_to_id(name): token for name, token in true_ids.items()}
        bare, wrapped = (self._backend.encode("a", add_special_tokens=wrap).ids for wrap in (False, True))
        start = wrapped.index(bare[0])

        def encode(text: str, add_special_tokens: bool) -> list[int]:
            tokens = [to_true_id.get(token, token) for token in backend.encode(text).ids]
            return wrapped[:start] + tokens + wrapped[start + len(bare) :] if add_special_tokens else tokens

        return encode
