"""Which runs of a source are quotes: those that are not empty and cut no word in two."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import regex
from numpy.typing import NDArray

_SCRIPTS_WITHOUT_SPACES = (
    *("Han", "Hiragana", "Katakana", "Bopomofo", "Yi", "Tibetan", "Thai", "Lao", "Khmer", "Myanmar"),
    *("Tai_Le", "New_Tai_Lue", "Tai_Tham", "Tai_Viet", "Javanese", "Balinese"),
)
# Unicode gives the last ones no script: they are the marks of length and repetition in Japanese.
_UNSPACED = "".join(rf"\p{{Script={script}}}" for script in _SCRIPTS_WITHOUT_SPACES) + "〆〱-〵ーｰﾞﾟ"
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
# An accent, a joiner or a soft hyphen belongs to the word before it.
_MARK = r"[\p{M}\u00ad\u200c\u200d]"
_WORD = regex.compile(f"{_LETTER}[{_LETTER}{_MARK}]*", regex.VERSION1)
_INSIDE_WORD = regex.compile(f"(?=[{_LETTER}{_MARK}])(?<={_LETTER}{_MARK}*)", regex.VERSION1)


def boundaries(source: str) -> NDArray[np.intp]:
    """The offsets at which a quote may start or end, in order."""
    words = np.fromiter(chain.from_iterable(word.span() for word in _WORD.finditer(source)), np.intp)
    changes = np.zeros(len(source) + 1, np.int8)
    changes[words[::2] + 1] += 1
    changes[words[1::2]] -= 1
    return np.flatnonzero(changes.cumsum(dtype=np.int8) == 0)


def occurrences(value: str, source: str) -> Iterator[int]:
    """Each offset at which `value` is a quote of `source`."""
    start = -1
    while value and (start := source.find(value, start + 1)) >= 0:
        if not (_INSIDE_WORD.match(source, start) or _INSIDE_WORD.match(source, start + len(value))):
            yield start


def why_no_quote(value: str, source: str) -> str | None:
    if next(occurrences(value, source), None) is not None:
        return None
    if not value:
        return "a quote cannot be empty"
    return f"{value!r:.200} {'cuts a word of the source in two' if value in source else 'is not in the source'}"
