"""Tokenizes prompts, and applies the chat template to conversations."""

import contextlib
import functools
import json
import logging
import re
from datetime import datetime
from typing import Any

from tokenizers import Tokenizer

from ....params.errors import InputError
from ....params.requests import ChatPrompt, Prompt, TextPrompt
from .control_tokens import Escaper, any_of, control_tokens
from .messages import Content, Message, as_parts, read_message, with_parsed_arguments, without_system_role
from .placeholders import Files, expand_text, expand_tokens, with_a_part_for_each_page

logger = logging.getLogger("rayform")

CACHED_TEMPLATES = 8
CACHED_TURNS = 256
LONGEST_CACHED_TURN = 100_000  # characters
PROBE = "314159265358"
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
NO_TEMPLATE = (
    "the model has no chat template, so it continues the messages' plain text, joined by blank lines; "
    "use its instruction-tuned version, or give it a chat_template"
)


class PromptEncoder:
    """Applies the chat template and tokenizes. Several threads may share one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self._escaper = functools.lru_cache(CACHED_TEMPLATES)(self._new_escaper)
        self._escaper_of = functools.lru_cache(CACHED_TEMPLATES)(functools.partial(Escaper, self._backend))
        self._encode_turn = functools.lru_cache(CACHED_TURNS)(self._encode)
        self._needs_parts = functools.lru_cache(CACHED_TEMPLATES)(self._shows_only_parts)
        self._drops_system = functools.lru_cache(CACHED_TEMPLATES)(self._leaves_out_system)
        self._warn_once = functools.cache(logger.warning)
        self._turn_starts = self._safe_boundaries()

    def encode(
        self, prompt: Prompt, max_model_len: int | None = None, files: Files = ()
    ) -> tuple[str | None, list[int]]:
        """Return the prompt's text as the model sees it (None for a prompt of token ids), and its tokens.

        The tokens include those of the images in `files`, for which the text has only placeholders. Raise InputError
        for a bad prompt. A text that cannot fit `max_model_len` is refused before tokenizing, which takes a hundred
        times the text's memory.
        """
        if isinstance(prompt, ChatPrompt):
            return self._encode_chat(prompt, max_model_len, files)
        if isinstance(prompt, TextPrompt):
            self._refuse_huge(prompt.text, max_model_len)
            # A chat template that was rendered by hand has written the start token already.
            started = prompt.text.startswith(self._tokenizer.bos_token or ())
            return prompt.text, self._encode(expand_text(prompt.text, files), prompt.add_special_tokens and not started)
        return None, expand_tokens(prompt.token_ids, files, self._encode)

    def _refuse_huge(self, text: str, max_model_len: int | None) -> None:
        if max_model_len is not None and (tokens := len(text) // self._longest_token) > max_model_len:
            raise InputError(f"the prompt has more than {tokens} tokens, and max_model_len is {max_model_len}")

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL, and skips the offsets that nobody reads.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def _encode_chat(self, prompt: ChatPrompt, max_model_len: int | None, files: Files) -> tuple[str, list[int]]:
        if not prompt.messages:
            raise InputError("the conversation has no messages")
        arguments = prompt.template_arguments | self._stopped_clock(prompt)
        escaper = self._escaper(str(arguments.get("chat_template") or ""))
        arguments |= {name: escaper.escape(arguments[name]) for name in ("tools", "documents") if name in arguments}
        messages = [read_message(index, message) for index, message in enumerate(prompt.messages)]
        messages = with_a_part_for_each_page(messages, files)
        templated = bool(arguments.get("chat_template") or self._tokenizer.chat_template)
        if templated:
            text = self._render_any_form(messages, arguments, escaper, prompt.system_may_move)
        elif files:
            raise InputError("a conversation with images needs a chat template, and the model has none")
        else:
            self._warn_once(NO_TEMPLATE)
            text = "\n\n".join(_escaped(message, escaper)["content"] for message in messages)
        shown = escaper.unescape(text)
        self._refuse_huge(shown, max_model_len)
        is_escaped, text = shown != text, expand_text(text, files)
        if is_escaped:
            return shown, escaper.encode(text, add_special_tokens=not templated)
        if not templated:
            return text, self._encode(text, add_special_tokens=True)
        if files:
            return shown, self._encode(text)
        # Rows share whole turns, such as their instructions, and those are tokenized once.
        tokens: list[int] = []
        for turn in self._turn_starts.split(text):
            tokens += self._encode_turn(turn) if len(turn) <= LONGEST_CACHED_TURN else self._encode(turn)
        return text, tokens

    def _stopped_clock(self, prompt: ChatPrompt) -> dict[str, str]:
        """Return template arguments that fix the template's clock at `prompt.now`. Empty if it never reads the time."""
        own, tools = prompt.template_arguments.get("chat_template"), prompt.template_arguments.get("tools")
        if prompt.now is None or "strftime_now" not in str(own or self._tokenizer.chat_template):
            return {}
        return {"chat_template": _dated(str(self._tokenizer.get_chat_template(own, tools)), prompt.now)}

    def _render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        if self._needs_parts(str(arguments.get("chat_template") or "")):
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        return self._apply_template(messages, arguments)

    def _shows_only_parts(self, template: str) -> bool:
        """Return whether the template silently drops string content and needs a list of parts, as SmolVLM's does."""

        def shows(content: Content) -> bool:
            with contextlib.suppress(ValueError):
                messages = [{"role": "user", "content": content}]
                return PROBE in self._apply_template(messages, {"chat_template": template or None})
            return False

        return not shows(PROBE) and shows(as_parts(PROBE))

    def _leaves_out_system(self, template: str) -> bool:
        """Return whether the template silently drops system messages.

        This probes with a marker, since a template may edit a real message: SmolLM3's removes `/no_think`.
        """
        messages = [{"role": "system", "content": PROBE}, {"role": "user", "content": "?"}]
        try:
            return PROBE not in self._render(messages, {"chat_template": template or None})
        except ValueError:
            return False

    def _apply_template(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments | {"tokenize": False}))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template failed: {error}") from error

    def _render_any_form(
        self, messages: list[Message], arguments: dict[str, Any], escaper: Escaper, system_may_move: bool
    ) -> str:
        """Render the chat template with the first form of the messages that it accepts.

        Templates differ in whether they take a system role and parsed tool arguments, and tell only by failing.
        """
        forms = [[with_parsed_arguments(message) for message in messages]]
        if forms[0] != messages:  # DeepSeek's templates take a tool call's arguments only as text.
            forms.append(messages)
        errors = []
        for form in forms:
            escaped = [_escaped(message, escaper) for message in form]
            if system_may_move:
                with contextlib.suppress(ValueError):  # A template with no system role refuses or drops it.
                    if not self._drops_system(str(arguments.get("chat_template") or "")):
                        return self._render(escaped, arguments)
                escaped = without_system_role(escaped)
            try:
                return self._render(escaped, arguments)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _new_escaper(self, template: str) -> Escaper:
        """Return the escaper for a chat template, which may add control tokens. Most add none and share one escaper."""
        return self._escaper_of(frozenset(control_tokens(self._tokenizer, template)))

    def _safe_boundaries(self) -> re.Pattern[str]:
        """Return a pattern for the places where the tokenizer always splits, so that turns can be tokenized apart."""
        added = self._tokenizer.added_tokens_decoder.values()
        every = "\0".join(token.content for token in added)
        boundaries = {
            token.content
            for token in added
            if token.special
            and not (token.lstrip or token.single_word or token.normalized)
            and every.count(token.content) == 1  # The token is not part of another.
        }
        return re.compile(f"(?={any_of(boundaries).pattern})")


def _escaped(message: Message, escaper: Escaper) -> Message:
    if isinstance(message["content"], list):
        message = message | {"content": escaper.join_split_controls(message["content"])}
    if message["role"] != "assistant" or not isinstance(message["content"], str):
        return dict(escaper.escape(message))
    # The model's own earlier turns may hold its markup.
    return dict(escaper.escape(message), content=escaper.escape_special(message["content"]))


@functools.lru_cache(CACHED_TEMPLATES)
def _dated(template: str, now: str) -> str:
    """Replace each `strftime_now` call in a template by its result, since transformers accepts no custom function."""
    moment = datetime.fromisoformat(now)
    return _CLOCK_CALL.sub(lambda call: json.dumps(moment.strftime(call[2]), ensure_ascii=False), template)
