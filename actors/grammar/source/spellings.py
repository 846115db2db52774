"""Lists the dates and numbers of a source text, keyed by their spelling there."""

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
    """The dates or numbers that the spelling can mean. There are several only without a locale, as for 03/04/2031."""
    starts: list[int]
    """The offsets at which the spelling occurs in the source."""


class QuoteSource(NamedTuple):
    """The text from which quotes are copied, and the locale in which its dates and numbers are parsed."""

    text: str
    locale: str | None = None

    def spellings(self, kind: Kind) -> dict[str, Spelling]:
        """Return the source's dates or numbers, keyed by their text, in the order of first occurrence."""
        return _spellings(self, kind)


@lru_cache(maxsize=8)
def _spellings(source: QuoteSource, kind: Kind) -> dict[str, Spelling]:
    find = find_dates if kind == "date" else find_numbers
    spellings: dict[str, Spelling] = {}
    for start, end, readings in find(source.text, read_locale(source.locale) if source.locale else None):
        spellings.setdefault(source.text[start:end], Spelling(readings, [])).starts.append(start)
    return spellings
