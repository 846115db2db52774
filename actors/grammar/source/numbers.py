"""Finds the numbers in a source text, and parses them."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cache, partial
from typing import Literal

import regex
from babel import Locale
from babel.numbers import list_currencies

from .scales import Number, with_scales

MAX_SPELLING = 80

_Spaces = Literal["separate", "group before a decimal comma", "group"]
"""Whether an ordinary space between digits splits numbers or groups thousands.

No-break and thin spaces always group.
"""

_FIXED_SPACES = "\u00a0\u2007\u2009\u202f"
_SPACE = f"[ {_FIXED_SPACES}]"
_MINUS = "[-\u2212\u2013\uff0d]"
_BIDI = "[\u200e\u200f\u061c]"
_POINT = r"(?:[.\u066b]|(?<=[\uff10-\uff19])\uff0e)"
_COMMA = r"(?:,|(?<=[\uff10-\uff19])\uff0c)"
_FRACTION = rf"(?:(?:{_POINT}|,)\d++)"
_END = rf"(?!(?:{_POINT}|,)?\d)"

# In running text, brackets repeat a number or add a remark: "thirty (30) days", "ten dollars ($10).", "Dune (1965)".
# They also hold area codes and the numbers of clauses.
_REMARK = (
    r"(?:(?<=\p{L}\s)\((?!\d[^()]{0,30}[.,]\d\d\))[^()]{1,40}\)(?:[.,;](?!\d)|\s\p{Ll}| \p{L}(?!\p{Lu}\p{Lu}\b))"
    r"|\((?:\d{4,}|0\d+)\)|(?<=[\w)])\(\d+\)|\(\d{3}\) ?\d{3}-\d|(?<![^\n])\(\d\d?\) \p{L})"
)

_DIGITS = re.compile(r"\.?\d(?:.*\d)?")
_PLAIN_SEPARATORS = str.maketrans(dict.fromkeys(f" {_FIXED_SPACES}\u2019\u066c", "'") | {"\uff0e": ".", "\uff0c": ","})
_WHOLE_AND_FRACTION = re.compile(
    r"(\d*|[1-9]\d{0,2}([.,'])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,\u066b](\d+))?([eE][-+]?\d+)?"
)
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


@cache
def number_pattern(spaces: _Spaces = "group before a decimal comma", *, doubtful: bool = False) -> regex.Pattern[str]:
    """Build the regex for a complete number, with its sign or its accounting brackets.

    `doubtful` also matches what might not be a sign: the brackets of a remark, and the hyphen of "RM-0.02".
    """

    def grouped(separator: str) -> str:
        return rf"(?!0)\d{{1,3}}(?:{separator}\d{{3}}){{1,12}}"

    separators = [_POINT, "['\u2019\u066c]", f"[{_FIXED_SPACES}]"]
    bodies = [grouped(separator) + _FRACTION + "?" for separator in separators]
    bodies.append(rf"(?!0)\d{{1,3}}(?:{_COMMA}\d{{2,3}}){{0,12}}{_COMMA}\d{{3}}{_FRACTION}?")  # Also India's lakhs.
    if spaces != "separate":
        bodies.append(rf"(?<!\d[-/:]){grouped(_SPACE)},\d++")
    if spaces == "group":
        bodies.append(rf"(?<!\p{{Cased}}|\d[-/:]){grouped(_SPACE)}{_FRACTION}?")
    bodies += [rf"\d++{_FRACTION}?", r"(?<![\w.])\.\d++"]
    # The last option takes the items of a list such as 1,2,3, and keeps a code such as 1.2.3 whole.
    digits = (
        rf"(?>(?:(?<!\d,)(?:{'|'.join(bodies)}){_END}|\d++(?:{_POINT}\d++)*+)"
        r"(?:(?<!\p{L}[\d.]{1,20})[eE][-+]?\d\d?\b|\p{Decomposition_Type=Fraction})?)"
    )
    codes = "|".join(sorted(list_currencies()))
    currency = rf"(?:\p{{Lu}}{{0,3}}\p{{Sc}}|(?=\p{{Lu}}{{3}})(?:{codes})|\p{{Lu}}\p{{L}}(?= ?[\d,]{{1,20}}\.\d\d))"
    amount = f"(?:{currency}{_SPACE}?)?{digits}"
    # After a word or a number, a hyphen is not a minus sign: PO-1182, 10-20, 5%-10%.
    sign = rf"(?:(?<![\p{{Cased}}\p{{N}}\p{{Pd}}%)]){_MINUS}|(?<!\d)\u2212){_BIDI}?"
    if doubtful:
        sign = rf"(?:{_BIDI}?{sign}|(?<=\p{{L}})-(?=[\d,.]{{1,20}}[.,]\d\d\b))"
    brackets = rf"{'' if doubtful else f'(?!{_REMARK})'}\({amount}(?:{_SPACE}?{currency})?\)"
    minus_behind = r"(?:(?<=[.,]\d\d)-(?![\w-]| ?\d|\p{Sc}))?"
    return regex.compile(
        rf"(?=[\d(.]|{_MINUS}|{_BIDI})(?:(?=[\d.]){digits}{minus_behind}|{sign}{amount}|(?=\(){brackets})"
    )


def find_numbers(source: str, locale: Locale | None) -> Iterator[Number]:
    """Yield the start, the end and the possible values of each number in `source`. A locale leaves one value.

    A word of scale belongs to its number, as in "1.2 million".
    """
    symbols = locale and locale.number_symbols["latn"]
    patterns = [number_pattern("group"), number_pattern("group", doubtful=True)]
    if symbols and not symbols["group"].isspace():  # There, "2 480.00" may be two cells of a table.
        patterns.append(number_pattern("separate"))
    spans = {found.span() for pattern in patterns for found in pattern.finditer(source)}
    if not symbols:  # Few locales have both spaces and a decimal point, so that may still be two cells.
        cells = [span for span in spans if " " in source[slice(*span)] and "." in source[slice(*span)]]
        spans.update(found.span() for span in cells for found in number_pattern("separate").finditer(source, *span))
    read = cache(partial(number_readings, decimal_symbol=symbols["decimal"] if symbols else None))
    numbers = ((start, end, readings) for start, end in sorted(spans) if (readings := read(source[start:end])))
    return with_scales(source, numbers, locale)


def number_readings(spelling: str, decimal_symbol: str | None = None) -> tuple[Decimal, ...]:
    """Return the values that a written number can have. `decimal_symbol` decides an ambiguous one such as 1.480."""
    found = _DIGITS.search(spelling)
    if not found or len(spelling) > MAX_SPELLING or any(map(str.isnumeric, spelling[found.end() :])):
        return ()
    # Anything around the digits is a minus sign or brackets, perhaps with a currency.
    sign = "-" if found[0] != spelling else ""
    digits = "".join(str(unicodedata.decimal(each, each)) for each in found[0].translate(_PLAIN_SEPARATORS))
    if either := _TWO_READINGS.fullmatch(digits):
        fraction, whole = (Decimal(sign + digits.replace(either[1], point)) for point in (".", ""))
        if decimal_symbol is None:
            return fraction, whole
        return (fraction if either[1] == decimal_symbol else whole,)
    if not (parts := _WHOLE_AND_FRACTION.fullmatch(digits)):
        return ()
    value = Decimal(f"{re.sub('[^0-9]', '', parts[1])}.{parts[3] or ''}{parts[4] or ''}")
    return (value.copy_negate() if sign and value else value,)
