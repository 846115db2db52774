"""Builds the expression for the JSON numbers in a range, digit by digit."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import groupby

from ...language import ranges
from ...language.expressions import (
    EMPTY,
    NOTHING,
    Expression,
    characters,
    choice,
    either,
    filtered,
    optional,
    repeat,
    sequence,
    text,
)
from ...language.regexes import read_regex
from ..reading.nodes import Bound

_INT64 = -(2**63), 2**63 - 1
_ALL_NINES = 10**19 - 1
_MAX_WHOLE_DIGITS = 40
_FRACTION_DIGITS = 20
# A decimal with at most this many digits survives a round trip through float64.
_EXACT_DIGITS = 15
_MAX_REMAINDERS = 4_000

_DIGIT = characters(((0x30, 0x39),))
_MANTISSA = read_regex(r"[1-9](?:\.[0-9]{1,20})?[eE]")
_ANY_SCIENTIFIC = read_regex(r"-?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]{1,20})?[eE][+-]?[0-9]{1,2}")
_NOT_WHOLE = read_regex(r"(?=.{1,16}$)-?[0-9]+\.0*[1-9][0-9]*")
SKETCH = read_regex(r"[-+.0-9Ee]+")


def within(value: float, low: Bound | None, high: Bound | None) -> bool:
    above = not low or value > low.value or (value == low.value and not low.exclusive)
    return above and (not high or value < high.value or (value == high.value and not high.exclusive))


def can_enforce(step: Fraction, low: Bound | None, high: Bound | None) -> bool:
    """Tell whether masks can enforce `multipleOf` in this range without tracking too many remainders."""
    scale = _decimal_places(step)
    modulus = int(step * 10**scale)
    digits = len(str(max(map(abs, _whole_range(low, high))))) + scale
    remainders = (min(modulus // math.gcd(modulus, 10**left), 10 ** (digits - left)) for left in range(digits))
    return scale <= _EXACT_DIGITS and sum(remainders) <= _MAX_REMAINDERS


@lru_cache(maxsize=256, typed=True)
def numbers(types: frozenset[str], low: Bound | None, high: Bound | None, step: Fraction | None) -> Expression:
    """Build the expression for the multiples of `step`, or all numbers, between `low` and `high`.

    An integer is never written with a decimal point or an exponent, unless fractions are allowed too.
    """
    # If the answer may be a float anyway, limit only the digit count, which compiles much faster than int64's range.
    reach = (-_ALL_NINES, _ALL_NINES) if "fraction" in types else _INT64
    whole = _integers(*_whole_range(low, high, reach), step) if "integer" in types else NOTHING
    pointed = _floats(low, high, step) if "fraction" in types else NOTHING
    if "integer" not in types:
        pointed = filtered([pointed, _NOT_WHOLE])
    return either(whole, pointed)


def _integers(first: int, last: int, step: Fraction | None) -> Expression:
    modulus, longest = step.numerator if step else 1, 10**_MAX_WHOLE_DIGITS - 1
    spelled = _Digits(0, modulus).signed(max(first, -longest), min(last, longest))
    nearest = first + -first % modulus if first > 0 else last - last % modulus
    return text(str(nearest)) if spelled is NOTHING and first <= nearest <= last else spelled


def _whole_range(low: Bound | None, high: Bound | None, reach: tuple[int, int] = _INT64) -> tuple[int, int]:
    """Return the first and last integer within the bounds.

    A missing bound defaults to `reach`, or to ten times the other bound if that lies beyond `reach`.
    """
    first = low and (math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value))
    last = high and (math.ceil(high.value) - 1 if high.exclusive else math.floor(high.value))
    if first is None:
        first = reach[0] if last is None or last >= reach[0] else 10 * last
    if last is None:
        last = reach[1] if first <= reach[1] else 10 * first
    return first, last


def _floats(low: Bound | None, high: Bound | None, step: Fraction | None) -> Expression:
    least, most = _nearest_float(low, math.inf), _nearest_float(high, -math.inf)
    if least > most:
        return NOTHING
    scale = max(_decimal_places(step), 1) if step else _FRACTION_DIGITS
    longest = 10**_EXACT_DIGITS - 1 if step else (_ALL_NINES + 1) * 10**scale - 1
    # A decimal between the shortest spellings of two floats is read as a float between them.
    first, last = Fraction(repr(least)), Fraction(repr(most))
    digits = _Digits(scale, int(step * 10**scale) if step else 1)
    plain = digits.signed(max(math.ceil(first * 10**scale), -longest), min(math.floor(last * 10**scale), longest))
    if step:
        return plain
    scientific = [_scientific(first, last), sequence(text("-"), _scientific(-last, -first))]
    ends = [text(repr(end)) for end, bound in ((least, low), (most, high)) if bound and "e" in repr(end)]
    return either(plain, *scientific, *ends, NOTHING if low or high else _ANY_SCIENTIFIC)


def _nearest_float(bound: Bound | None, inward: float) -> float:
    """Return the outermost float that the bound allows. `inward` is +inf for a lower bound, -inf for an upper one."""
    largest = sys.float_info.max
    if bound is None:
        return math.copysign(largest, -inward)
    value = float(max(-largest, min(bound.value, largest)))
    allowed = within(value, bound, None) if inward > 0 else within(value, None, bound)
    return value if allowed else math.nextafter(value, inward)


def _scientific(first: Fraction, last: Fraction) -> Expression:
    """Build the positive numbers in scientific notation, for each exponent whose decade lies wholly in the range."""
    if last <= 0:
        return NOTHING
    lowest, highest = -307, len(str(last.numerator)) - len(str(last.denominator))
    if first > 0:
        lowest = max(lowest, len(str(first.numerator)) - len(str(first.denominator)) - 1)
    while Fraction(10) ** lowest < first:
        lowest += 1
    while Fraction(10) ** (highest + 1) > last:
        highest -= 1

    def exponents(low: int, high: int) -> Expression:
        unsigned = _Digits(0, 1).unsigned
        return either(unsigned(low, high), sequence(text("0"), unsigned(low, min(high, 9))))

    positive = sequence(optional(text("+")), exponents(max(lowest, 0), highest))
    return sequence(_MANTISSA, either(positive, sequence(text("-"), exponents(max(-highest, 1), -lowest))))


def _decimal_places(step: Fraction) -> int:
    places = 0
    while 10**places % step.denominator:
        places += 1
    return places


class _Digits:
    """Builds expressions for the multiples of `modulus` in a range, written with `scale` decimal places.

    Trailing zeros after the point are optional.
    """

    def __init__(self, scale: int, modulus: int) -> None:
        self._scale, self._modulus = scale, modulus
        self._tails: dict[tuple[int, int, int, int], Expression] = {}

    def signed(self, first: int, last: int) -> Expression:
        has_negative_zero = self._scale > 0 and first < 0
        negative = self.unsigned(max(-last, 0 if has_negative_zero else 1), -first)
        return either(self.unsigned(max(first, 0), last), sequence(text("-"), negative))

    def unsigned(self, first: int, last: int) -> Expression:
        return choice(self._by_length(first, last)) if first <= last else NOTHING

    def _by_length(self, first: int, last: int) -> Iterator[Expression]:
        def is_free(length: int) -> bool:
            return (
                self._modulus == 1 and length > self._scale + 1 and first <= 10 ** (length - 1) < 10**length <= last + 1
            )

        for free, group in groupby(range(self._scale + 1, max(len(str(last)), self._scale + 1) + 1), is_free):
            lengths = list(group)
            if free:
                more = repeat(_DIGIT, lengths[0] - self._scale - 1, lengths[-1] - self._scale - 1)
                yield sequence(characters(((0x31, 0x39),)), more, self._tail(self._scale, 0, last, 0))
            else:
                for length in lengths:
                    yield self._tail(length, max(first, 10 ** (length - 1) if length > self._scale + 1 else 0), last, 0)

    def _tail(self, length: int, first: int, last: int, remainder: int) -> Expression:
        """Return the expression for `length` digits whose value is in the range and is `remainder` mod the modulus."""
        key = length, max(first, 0), min(last, 10**length - 1), remainder % self._modulus
        if key not in self._tails:
            self._tails[key] = self._spell(*key)
        return self._tails[key]

    def _spell(self, length: int, first: int, last: int, remainder: int) -> Expression:
        lowest = first + (remainder - first) % self._modulus
        if lowest > last:
            return NOTHING
        if length == 0:
            return EMPTY
        if self._modulus == 1 and last - first + 1 == 10**length:
            if length > self._scale:
                whole = length - self._scale
                return sequence(repeat(_DIGIT, whole, whole), self._tail(self._scale, 0, last, 0))
            digits = repeat(_DIGIT, 1, length)
        else:
            leading: dict[Expression, str] = {}
            for digit in range(10):
                worth = digit * 10 ** (length - 1)
                rest = self._tail(length - 1, first - worth, last - worth, remainder - worth)
                leading[rest] = leading.get(rest, "") + str(digit)
            digits = choice(sequence(characters(ranges.of(heads)), rest) for rest, heads in leading.items())
        if length == self._scale:
            return sequence(text("."), digits)
        return optional(digits) if length < self._scale and lowest == 0 else digits
