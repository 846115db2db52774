"""Finds the dates in a source text, and parses them. Month names and date patterns come from CLDR."""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from babel import Locale
from babel.dates import tokenize_pattern

from .boundaries import WORD

_ENGLISH = ("en", "en_GB")  # One has "Sep", and the other "Sept".
_WIDTHS = ("abbreviated", "wide")

# These patterns run on folded text, which is in lower case, with no accents and with ASCII digits.
_DAY = r"(?<!\d)(?P<day>\d\d?)(?!\d)"
_ORDINAL_DAY = _DAY + "(?:st|nd|rd|th|er|o|°)?"
_MONTH = r"(?<!\d)(?P<month>\d\d?)(?!\d)"
_YEAR = r"(?<!\d)(?P<year>\d{4}|\d\d(?![.,:]\d))(?!\d)"
_FULL_YEAR = r"(?<!\d)(?P<year>\d{4})(?!\d)"
_GAP = r"[\s,./'\u2019-]{0,5}"
_RANGE_OF_DAYS = r"\s+\d\d? ?- ?\d\d\b"
_SEPARATOR = r"(?P<separator>[\u200e\u200f ]?[./\u2013-] ?)"
# Mixed separators, as in 29-03/2018, make a date only with a four-digit year.
_NEXT_SEPARATOR = r"(?:(?P=separator)|[./-] ?(?=(?:19|20)\d\d))"
_NUMERIC = {
    "dmy": _DAY + _SEPARATOR + _MONTH + _NEXT_SEPARATOR + _YEAR,
    "mdy": _MONTH + _SEPARATOR + _DAY + _NEXT_SEPARATOR + _YEAR,
    "ymd": r"(?<!\d)(?P<year>\d{4}|\d\d)" + _SEPARATOR + _MONTH + _NEXT_SEPARATOR + _DAY,
}
_ERAS = {"令和": 2018, "平成": 1988, "昭和": 1925, "民國": 1911, "民国": 1911}
"""The year before the first of each era of Japan and Taiwan."""
_WITHOUT_NAMES = [
    rf"(?P<era>{'|'.join(_ERAS)}) ?(?P<year>\d{{1,3}}) ?年 ?{_MONTH} ?月 ?{_DAY} ?日",
    r"(?<![\w-])(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)(?![\d-]|,\d)",
    f"{_FULL_YEAR} ?[年년] ?{_MONTH} ?[月월] ?{_DAY} ?[日일]",
]
# A date lies within this many characters of its digits, so the rest of a source is not searched.
_REACH = 40
_NEAR_DIGITS = re.compile(rf"\d\d*(?:\D{{1,{_REACH}}}\d+)*")


class _Folding(dict[int, str]):
    """A `str.translate` table that removes case and accents. It maps one character to one, so offsets are kept."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        parts = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", character).upper().casefold())
        folded = str(unicodedata.decimal(character, parts if len(parts) == 1 and not parts.isdigit() else character))
        return self.setdefault(code, folded)


# PDFs have any of these for a hyphen.
_FOLDING = _Folding(dict.fromkeys(map(ord, "\xad\u2010\u2011\u2012\u2212"), "-"))


def find_dates(source: str, locale: Locale | None) -> Iterator[tuple[int, int, tuple[datetime.date, ...]]]:
    """Yield the start, the end and the possible values of each date in `source`. A locale leaves one value."""
    (patterns, months), text = _spellings(locale), source.translate(_FOLDING)
    readings: dict[tuple[int, int], dict[datetime.date, None]] = {}
    with_full_year = bytearray(len(text))
    short = set()
    for digits in _NEAR_DIGITS.finditer(text):
        if digits.end() - digits.start() < 5:
            continue
        for pattern in patterns:
            for found in pattern.finditer(text, digits.start() - _REACH, digits.end() + _REACH):
                if (date := _date(found, months, locale)) and not _is_part_of_more(found):
                    readings.setdefault(found.span(), {})[date] = None
                    if len(found["year"]) == 4 or "era" in pattern.groupindex:
                        with_full_year[found.start() : found.end()] = b"\1" * len(found[0])
                    else:
                        short.add(found.span())
    for (start, end), dates in sorted(readings.items()):
        # "1 March 13" is no date in "Page 1 March 13, 2031".
        if (start, end) not in short or not any(with_full_year[start:end]):
            yield start, end, tuple(dates)[: 1 if locale else None]


def _date(found: re.Match[str], months: dict[str, int], locale: Locale | None) -> datetime.date | None:
    year, month = int(found["year"]), found["month"]
    if "era" in found.re.groupindex:
        year += _ERAS[found["era"]]
    elif len(found["year"]) == 2:
        year += 1900 if year >= 69 else 2000  # As %y does.
    elif locale and locale.language == "th" and year >= 2400:
        year -= 543  # The Buddhist era has the Gregorian months.
    elif locale and locale.character_order == "right-to-left" and year < 1500:
        return None  # The Hijri calendars do not.
    with suppress(ValueError):
        return datetime.date(year, months.get(month) or int(month), int(found["day"]))
    return None


def _is_part_of_more(found: re.Match[str]) -> bool:
    """Tell whether the match splits a word or a number, or is part of a longer code such as 03-10-20-55."""
    text, (start, end) = found.string, found.span()
    if any(WORD.fullmatch(text, edge - 1, edge + 1) for edge in (start, end) if edge):
        return True
    joiners = ".", found[0].lstrip("0123456789")[:1] if re.fullmatch(r"[\d/\u2013-]+", found[0]) else "."
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    continues = before[:1].isdigit() and before[1:] in (*joiners, ":") and text[start].isdigit()
    return continues or (after[1:].isdigit() and after[0] in joiners)


@lru_cache(maxsize=64)
def _spellings(locale: Locale | None) -> tuple[list[re.Pattern[str]], dict[str, int]]:
    """Return the regexes for dates, with the locale's preferred order first, and the month numbers by name."""
    own_months = _months(locale) if locale else {}
    english = {name: number for language in _ENGLISH for name, number in _months(Locale.parse(language)).items()}
    months = _abbreviations(own_months) | english | own_months
    month = rf"(?P<month>{_either(months)})\.?"
    patterns = [
        *(_NUMERIC[order] for order in _orders(locale)),
        rf"{_ORDINAL_DAY}(?:\s+(?:day\s+)?of)?{_GAP}{month}{_GAP}{_YEAR}",
        rf"{month}(?!{_RANGE_OF_DAYS}){_GAP}{_ORDINAL_DAY}{_GAP}{_YEAR}",
        rf"(?<![./-]){_FULL_YEAR}[ ./-]{month}[ /-]?{_DAY}(?!:\d|,? ?\d{{4}})",
        *_WITHOUT_NAMES,
    ]
    if locale:
        own = (_from_cldr(form.pattern, locale, month) for form in locale.date_formats.values())
        patterns = [*own, *patterns]
    return [re.compile(pattern) for pattern in dict.fromkeys(patterns)], months


def _months(locale: Locale) -> dict[str, int]:
    return {
        name: number
        for context in locale.months.values()
        for width in _WIDTHS
        for number, written in context[width].items()
        for name in _forms(written)
        if not name.isdigit()
    }


def _abbreviations(months: dict[str, int]) -> dict[str, int]:
    """Return each start of three or more letters that only one month's names have. CLDR lists few of those in use."""
    starts = {(name[:end], number) for name, number in months.items() if name.isalpha() for end in range(3, len(name))}
    uses = Counter(start for start, _ in starts)
    return {start: number for start, number in starts if uses[start] == 1}


def _orders(locale: Locale | None) -> list[str]:
    """Return the orders of day, month and year, with the locale's first."""
    if locale is None:
        return list(_NUMERIC)
    short, long = (
        "".join(field[0] for kind, field in tokenize_pattern(locale.date_formats[width].pattern) if kind == "field")
        for width in ("short", "long")
    )
    # A locale that writes the year first shows its order of day and month where it names the month.
    fields = (long if short[0] == "y" else short).replace("L", "M")
    year_last = ["dmy", "mdy"] if fields.find("d") < fields.find("M") else ["mdy", "dmy"]
    return ["ymd", *year_last] if short[0] == "y" else [*year_last, "ymd"]


def _from_cldr(pattern: str, locale: Locale, month_name: str) -> str:
    """Translate a CLDR date pattern, such as "d 'de' MMMM 'de' y", into a regex for folded text."""
    weekdays = [name for days in locale.days.values() for width in _WIDTHS for name in days[width].values()]
    eras = [names[1] for names in locale.eras.values()]
    parts = []
    for kind, token in tokenize_pattern(pattern):
        if kind == "chars":
            parts.append(r"\s*".join(map(re.escape, re.split(r"\s+", str(token).translate(_FOLDING)))))
        elif token[0] in "ML":
            parts.append(month_name if int(token[1]) >= 3 else _MONTH)
        elif token[0] in "yd":
            parts.append(_YEAR if token[0] == "y" else _ORDINAL_DAY)
        else:
            names = eras if token[0] == "G" else weekdays
            parts.append(rf"(?:{_either(form for name in names for form in _forms(name))})\.?")
    joined = "".join(parts).replace(rf"de\s*{_YEAR}", rf"del?\s*{_YEAR}")  # Spanish also has "del 2031".
    return joined.removeprefix(r"\s*").removesuffix(r"\s*")


def _forms(name: str) -> set[str]:
    """Return the spellings of a month, day or era name to look for in text that `_FOLDING` has translated.

    Folding removes case and composed accents but keeps combining marks, so both NFC and NFD are covered. A final
    period is dropped.
    """
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return {form.translate(_FOLDING).removesuffix(".") for form in forms}


def _either(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name))))
