"""Validators for single fields. Each returns the value as a plain type, or raises InputError naming the field."""

import math
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import NoReturn

from .errors import InputError


def refuse(field: str, rule: str, value: object) -> NoReturn:
    raise InputError(f"{field} must be {rule}, got {reprlib.repr(value)}")


def integer(field: str, value: object, low: float = -math.inf, high: float = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        refuse(field, "an integer", value)
    if int(value) < low:
        refuse(field, f"at least {low}", value)
    if int(value) > high:
        refuse(field, f"at most {high}", value)
    return int(value)


def optional_integer(field: str, value: object, low: float = -math.inf) -> int | None:
    return None if value is None else integer(field, value, low)


def number(field: str, value: object, low: float, high: float = math.inf, *, above_low: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, float | Real) or not _is_finite(value):
        refuse(field, "a finite number", value)
    if not low <= float(value) <= high or (above_low and value == low):
        lower = f"above {low}" if above_low else f"at least {low}"
        refuse(field, lower if high == math.inf else f"{lower} and at most {high}", value)
    return float(value)


def flag(field: str, value: object) -> bool:
    if value not in (True, False):
        refuse(field, "True or False", value)
    return bool(value)


def one_of(field: str, value: object, options: Collection[object]) -> None:
    if value not in options:
        refuse(field, f"one of {', '.join(map(repr, options))}", value)


def items(field: str, values: object) -> list[object]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        refuse(field, "a list", values)
    return list(values)


def token_ids(field: str, values: object) -> list[int]:
    """Validate a list of token ids, and drop duplicates. The engine checks them against the vocabulary later."""
    return list(dict.fromkeys(integer(f"each of {field}", value, 0) for value in items(field, values)))


def strings(field: str, values: object) -> list[str]:
    """Validate a list of non-empty strings, and drop duplicates. A lone string counts as a list of one."""
    distinct = {}
    for value in [values] if isinstance(values, str) else items(field, values):
        if not isinstance(value, str) or not value:
            refuse(f"each of {field}", "a non-empty string", value)
        distinct[str(value)] = True
    return list(distinct)


def _is_finite(value: float | Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # An integer too large for a float.
        return False
