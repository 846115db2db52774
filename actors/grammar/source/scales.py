"""Joins numbers with the words of scale that follow them, such as "million". The words come from CLDR."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import lru_cache

import regex
from babel import Locale

Number = tuple[int, int, tuple[Decimal, ...]]
"""The start and the end of a number in its source, and its possible values."""

_OF_MONEY = {"k": 10**3, "m": 10**6, "mn": 10**6, "b": 10**9, "bn": 10**9}
"""Abbreviations that are scales only directly after an amount with a currency sign, as in $1.2M."""
_CURRENCY = regex.compile(r"(?<=\p{Sc} ?[\d.,]+)")


def with_scales(source: str, numbers: Iterable[Number], locale: Locale | None) -> Iterator[Number]:
    """Yield each of the sorted `numbers` with its word of scale. If the word may be another, also yield it without."""
    held: Number | None = None
    held_factor = 1
    for start, end, readings in numbers:
        word, factor, is_sure = _scale_after(source, end, locale)
        values = tuple(reading * factor for reading in readings) if word else readings
        # 3万5000 and 1억 5000만 are each one number.
        is_next = held is not None and start >= held[1] and source[held[1] : start] in ("", " " * bool(word))
        if held and is_next and len(values) == 1 and 0 < values[0] < held_factor:
            held = held[0], end + len(word), tuple(value + values[0].copy_sign(value) for value in held[2])
            held_factor = factor
            continue
        if held:
            yield held
        if not is_sure:
            yield start, end, readings
        held, held_factor = (start, end + len(word), values) if word else None, factor
    if held:
        yield held


def _scale_after(source: str, end: int, locale: Locale | None) -> tuple[str, int, bool]:
    """Return the word of scale after a number, with the space before it, its factor, and whether it surely is one."""
    pattern, words, factors = _scales(locale)
    if not (found := pattern.match(source, end)):
        return "", 1, False
    index = (found.lastindex or 0) - 1
    starts_word = found[0][0].isspace() and source[found.end() : found.end() + 1].isalpha()
    # Otherwise it may be a name, as in Thousand Island. Words for 10 ** 12 also mean "organic" and "article".
    is_plain = found[0].lstrip() == words[index] and factors[index] < 10**12 and not starts_word
    return found[0], factors[index], is_plain or bool(_CURRENCY.match(source, end))


@lru_cache(maxsize=64)
def _scales(locale: Locale | None) -> tuple[regex.Pattern[str], list[str], list[int]]:
    """Return a regex for the words of scale in English and in `locale`, and the word and the factor of each group."""
    factors = {}
    for language in filter(None, [Locale("en"), locale]):
        # Shorter abbreviations, such as "M" and "Cr", are also units and marks of credit.
        for width, shortest in (("short", 3), ("long", 1)):
            for forms in language.compact_decimal_formats[width].values():
                for size, form in forms.items():
                    if len(word := form.suffix[0].replace("'", "").strip().removesuffix(".")) >= shortest:
                        factors[word] = int(size) // 10 ** (form.int_prec[0] - 1)
    words = sorted(factors, key=len)[::-1]  # The locale's "Billion" goes before the English one.
    either = "|".join("(" + r"\s+".join(map(regex.escape, word.split())) + ")" for word in words)
    of_money = rf"{_CURRENCY.pattern}(?i:{'|'.join(f'({each})' for each in _OF_MONEY)})(?!\p{{N}})"
    # A sentence may wrap before the word, but a line that starts with a capital is another.
    pattern = regex.compile(rf"(?:(?:\p{{Zs}}|\n(?=\p{{Ll}}))?(?i:{either})|{of_money})(?![\p{{Cased}}\p{{M}}])")
    return pattern, [*words, *_OF_MONEY], [*map(factors.__getitem__, words), *_OF_MONEY.values()]
