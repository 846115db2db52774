"""From a prompt to its tokens."""

import functools
import json
import re
import secrets
from collections.abc import Callable
from datetime import datetime
from typing import Any

from tokenizers import Tokenizer

from ....params.requests import ChatPrompt, Prompt, TextPrompt

CACHED_TURNS = 256
LONGEST_CACHED_TURN = 100_000  # characters


class PromptEncoder:
    """Applies the chat template and tokenizes. Several threads may share one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._longest_token = max(map(len, self._backend.get_vocab()))
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        # Markup such as <think> and <tool_call> steers a model too, although it is not flagged as special.
        self._controls = special | {token.content for token in added if re.fullmatch(r"<.+>", token.content)}
        self._any_special, self._any_control = _any_of(special), _any_of(self._controls)
        self._mark = secrets.token_hex(8)
        self._encode_turn = functools.lru_cache(CACHED_TURNS)(self._encode)
        self._turn_starts = self._safe_boundaries(added)

    def encode(self, prompt: Prompt, max_model_len: int | None = None) -> tuple[str | None, list[int]]:
        """The text as the model sees it, and its tokens. A bad prompt is a ValueError.

        So is a text that cannot fit `max_model_len`, since tokenizing takes a hundred times a text's memory.
        """
        if isinstance(prompt, ChatPrompt):
            return self._encode_chat(prompt, max_model_len)
        if isinstance(prompt, TextPrompt):
            self._refuse_huge(prompt.text, max_model_len)
            # A chat template that was rendered by hand has written the start token already.
            started = prompt.text.startswith(self._tokenizer.bos_token or ())
            return prompt.text, self._encode(prompt.text, prompt.add_special_tokens and not started)
        return None, list(prompt.token_ids)

    def _refuse_huge(self, text: str, max_model_len: int | None) -> None:
        if max_model_len is not None and (tokens := len(text) // self._longest_token) > max_model_len:
            raise ValueError(f"the prompt has more than {tokens} tokens, and max_model_len is {max_model_len}")

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL, and skips the offsets that nobody reads.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def _encode_chat(self, prompt: ChatPrompt, max_model_len: int | None) -> tuple[str, list[int]]:
        if not prompt.messages:
            raise ValueError("the conversation has no messages")
        messages = [self._escape_message(index, message) for index, message in enumerate(prompt.messages)]
        templated = bool(prompt.template_arguments.get("chat_template") or self._tokenizer.chat_template)
        if templated:
            text = self._render(messages, _clock(prompt) | prompt.template_arguments)
        else:
            text = "\n\n".join(message.get("content") or "" for message in messages)
        shown = self._unescape(text)
        self._refuse_huge(shown, max_model_len)
        if shown != text:
            return shown, self._encode_escaped(text, add_special_tokens=not templated)
        if not templated:
            return text, self._encode(text, add_special_tokens=True)
        # Rows share whole turns, such as their instructions, and those are tokenized once.
        tokens: list[int] = []
        for turn in self._turn_starts.split(text):
            tokens += self._encode_turn(turn) if len(turn) <= LONGEST_CACHED_TURN else self._encode(turn)
        return text, tokens

    def _render(self, messages: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments | {"tokenize": False}))
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template failed: {error}") from error

    def _safe_boundaries(self, added: Any) -> re.Pattern[str]:
        """Matches where the tokenizer itself splits a text, so that the parts can be tokenized apart."""
        boundaries = {
            token.content
            for token in added
            if token.special
            and not (token.lstrip or token.single_word or token.normalized)
            and not any(token.content in other for other in self._controls - {token.content})
        }
        return re.compile(f"(?={_any_of(boundaries).pattern})")

    def _escape_message(self, index: int, message: dict[str, Any]) -> dict[str, Any]:
        """The message with plain text as its content, and a stand-in for each control token spelled in that text."""
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str):
            raise ValueError(f"message {index} has no role")
        if isinstance(content, list):
            content = "\n".join(_text_of_part(index, part) for part in content)
        if content is None and message.get("tool_calls"):
            return message
        if not isinstance(content, str):
            raise ValueError(f"the content of message {index} must be text, got {content!r:.80}")
        # The model's own earlier turns may hold its markup.
        controls = self._any_special if role == "assistant" else self._any_control
        return message | {"content": controls.sub(lambda found: f"{self._mark}{found[0].encode().hex()}_", content)}

    def _unescape(self, text: str) -> str:
        return re.sub(f"{self._mark}([0-9a-f]+)_", lambda found: bytes.fromhex(found[1]).decode(), text)

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> list[int]:
        """The template's control tokens get secret names, and a tokenizer that knows only those reads the text."""
        renamed = self._any_control.sub(lambda found: self._secret_name(found[0]), text)
        return self._secret_encoder(self._unescape(renamed), add_special_tokens)

    def _secret_name(self, control: str) -> str:
        return f"\x00{self._mark[::-1]}{control}"

    @functools.cached_property
    def _secret_encoder(self) -> Callable[[str, bool], list[int]]:
        description = json.loads(self._backend.to_str())
        true_ids = {}
        for token in description["added_tokens"]:
            if token["content"] in self._controls:
                token["content"] = self._secret_name(token["content"])
            true_ids[token["content"]] = token["id"]
        description["post_processor"] = None  # It knows the true ids, which may mean other tokens here.
        backend = Tokenizer.from_str(json.dumps(description))
        to_true_id = {backend.token_to_id(name): token for name, token in true_ids.items()}
        bare, wrapped = self._encode("a"), self._encode("a", add_special_tokens=True)
        start = wrapped.index(bare[0])

        def encode(text: str, add_special_tokens: bool) -> list[int]:
            tokens = [to_true_id.get(token, token) for token in backend.encode(text).ids]
            return wrapped[:start] + tokens + wrapped[start + len(bare) :] if add_special_tokens else tokens

        return encode


def _clock(prompt: ChatPrompt) -> dict[str, Any]:
    """A template's variable hides the global of the same name, which reads the real time."""
    return {} if prompt.now is None else {"strftime_now": datetime.fromisoformat(prompt.now).strftime}


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _text_of_part(index: int, part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise ValueError(f"message {index} has a part of type {kind}, but only text is supported")
    return text
