"""The dates and numbers of a source, by their spellings."""

import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

from ....params.quote import read_locale
from .dates import find_dates
from .numbers import find_numbers

Kind = Literal["date", "number"]
Value = datetime.date | Decimal


class Spelling(NamedTuple):
    readings: tuple[Value, ...]
    """The values that it can have. There are several only without a locale."""
    starts: list[int]
    """The offsets at which the source has it."""


class Source(NamedTuple):
    """The text from which quotes are copied, and the locale in which it is read."""

    text: str
    locale: str | None = None

    def spellings(self, kind: Kind) -> dict[str, Spelling]:
        """Return the source's dates or numbers, in the order of their first occurrences."""
        return _spellings(self, kind)


@lru_cache(maxsize=8)
def _spellings(source: Source, kind: Kind) -> dict[str, Spelling]:
    find = find_dates if kind == "date" else find_numbers
    spellings: dict[str, Spelling] = {}
    for start, end, readings in find(source.text, read_locale(source.locale) if source.locale else None):
        spellings.setdefault(source.text[start:end], Spelling(readings, [])).starts.append(start)
    return spellings
