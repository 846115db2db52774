"""Finds a reasoning format's markers, such as <think>, in a tokenizer's tokens. params/reasoning.py lists them."""

import codecs
import contextlib
import re
from collections.abc import Iterable
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from ....params.errors import InputError
from ....params.reasoning import REASONING_PARSERS, Markers
from ...grammar.vocabulary import Vocabulary
from .control_tokens import TAG, any_of, control_tokens
from .detokenizer import Decode

# Markers are matched as bytes, since the same text has many tokenizations. A token without text is represented by its
# id between two bytes that UTF-8 never uses.
_TEXTLESS = b"\xff%d\xfe"
_ANY_TEXTLESS = re.compile(rb"\xff([0-9]+)\xfe")
_FREE_THOSE_BYTES = bytes.maketrans(b"\xff\xfe", b"\xfd\xfd")


class Phase(Enum):
    UNDECIDED = auto()
    """The next tokens either open the thinking or start the answer."""
    THINKING = auto()
    ANSWERING = auto()


class ReasoningParser:
    def __init__(self, name: str, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.markers = markers = REASONING_PARSERS[name]
        self._vocabulary = vocabulary
        added = {text: token for text, token in tokenizer.get_added_vocab().items() if token < vocabulary.size}
        if not markers.can_be_written(added):
            raise InputError(
                f"reasoning_parser={name!r} needs a tokenizer with the tokens {' and '.join(markers.tags)}"
            )
        every = "".join([*markers.opening, *markers.closing, *markers.answer_header])
        self._tags = {tag: added[tag] for tag in TAG.findall(every) if tag in added}
        self._turn_boundaries = set(control_tokens(tokenizer).values()) - set(self._tags.values())
        self.pieces = [
            text.translate(_FREE_THOSE_BYTES) or _TEXTLESS % token for token, text in enumerate(vocabulary.token_bytes)
        ]
        """Each token's bytes."""

        self.opening_tokens = [self._spell(text) for text in markers.opening]
        self.header_tokens = self._spell("".join(markers.answer_header[:1]))
        self.closings = self._spellings(markers.closing)
        self.any_closing = re.compile(b"|".join(map(re.escape, self.closings)))
        self.starts = dict.fromkeys(self._spellings(markers.opening), Phase.THINKING)
        """The markers that may appear in the UNDECIDED phase, and the phase that each starts."""
        self.starts |= dict.fromkeys(self._spellings(markers.answer_header), Phase.ANSWERING)
        self.after_closing = Phase.UNDECIDED if markers.answer_header else Phase.ANSWERING
        end = self.join(self._spell(markers.header_end))
        stems = b"|".join(re.escape(start.removesuffix(end)) for start in self.starts)
        self._long_header = re.compile(b"(%b)(?:(?!%b).)*" % (stems, re.escape(end)), re.DOTALL) if end else None

        after_thought, after_none = _separators(tokenizer, markers)
        self.separator, self._separator_after_none = after_thought.encode(), after_none.encode()
        self.closing_tokens = self._spell(markers.closing[0]) + self.header_tokens
        """The tokens from the end of the thinking to the earliest point where an answer may start."""
        self.separated_closing_tokens = self._spell(markers.closing[0] + after_thought) + self.header_tokens
        """Like `closing_tokens`, with the line breaks that the model would write before its answer."""

    def read_prompt(self, prompt: list[int]) -> tuple[Phase, list[int]]:
        """Return the phase at the end of the prompt, and the separator tokens still missing after a closing marker.

        Only the prompt's last turn counts, since earlier turns may have thinking of their own.
        """
        last = list(takewhile(lambda token: token not in self._turn_boundaries, reversed(prompt)))
        turn = self.marker_text(last[::-1])
        leads = self.starts | dict.fromkeys(self.closings, self.after_closing)
        ends = {start + len(marker): phase for marker, phase in leads.items() if (start := turn.rfind(marker)) >= 0}
        if not ends:
            return Phase.UNDECIDED, []
        phase = ends[max(ends)]
        return phase, self.rest_of(self._separator_after_none, turn[max(ends) :]) if phase is Phase.ANSWERING else []

    def expects_header(self, prompt: list[int]) -> bool:
        """Tell whether the prompt is a chat in a format whose answers start with a header, and not plain text."""
        return bool(self.header_tokens) and any(tag in prompt for tag in self._tags.values())

    def marker_text(self, tokens: Iterable[int]) -> bytes:
        """Join tokens into bytes to compare with markers. A header's text after its channel name is left out."""
        text = self.join(tokens)
        return self._long_header.sub(rb"\1", text) if self._long_header else text

    def rest_of(self, separator: bytes, written: bytes) -> list[int]:
        return self.spell_text(separator[len(written) :]) if separator.startswith(written) else []

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def text_of(self, data: bytes, decode: Decode, *, final: bool) -> str:
        """Decode the bytes from `join` to text. Unless `final`, an incomplete last character is left out."""
        data = _ANY_TEXTLESS.sub(lambda found: decode([int(found[1])]).encode(), data)
        return codecs.utf_8_decode(data, "replace", final)[0]

    def spell_text(self, text: bytes) -> list[int]:
        return (text and self._vocabulary.spell(text)) or []

    def _spell(self, marker: str) -> list[int]:
        tokens: list[int] = []
        for part in re.split(f"({any_of(self._tags).pattern})", marker):
            tokens += [self._tags[part]] if part in self._tags else self.spell_text(part.encode())
        return tokens

    def _spellings(self, texts: tuple[str, ...]) -> list[bytes]:
        plain = [text.encode() for text in texts if self.markers.plain_text]
        return list(dict.fromkeys([*(self.join(self._spell(text)) for text in texts), *plain]))


def _separators(tokenizer: Any, markers: Markers) -> tuple[str, str]:
    """Return the line breaks that the chat template puts before an answer: (after thinking, without thinking)."""
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}
    pattern = re.compile(re.escape(markers.closing[0].strip()) + r"(\n*(?=ANSWER)|\n+\Z)")

    def shown(messages: list[dict[str, str]], otherwise: str, **arguments: bool) -> str:
        with contextlib.suppress(Exception):  # A template is a program, and there may be none.
            if found := pattern.search(tokenizer.apply_chat_template(messages, tokenize=False, **arguments)):
                return found[1]
        return otherwise

    after_none = shown([question], markers.separator, add_generation_prompt=True, enable_thinking=False)
    after_none = shown([question, answer], after_none)
    thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hm.")
    return shown([question, answer | thought], after_none), after_none
