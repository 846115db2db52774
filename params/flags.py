"""Derives a command-line flag from a setting's type, for the `rayform` command and `EngineArgs.add_cli_args`."""

import json
from collections.abc import Callable
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

from .errors import InputError


class FlagType(NamedTuple):
    convert: Callable[[str], Any]
    """Parses one value of the flag. `bool` means a switch, which takes no value."""
    is_list: bool = False


def flag_type(annotation: Any) -> FlagType | None:
    """Return how a flag reads a setting of this type, or None if the type is too complex for a flag."""
    kinds = set(get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]) - {NoneType}
    containers = {(get_origin(kind), *get_args(kind)[:1]) for kind in kinds}
    if kinds in ({bool}, {int}, {float}, {str}):
        return FlagType(kinds.pop())
    if kinds == {bool, str}:
        return FlagType(str)
    if containers & {(list, str), (tuple, str)}:
        return FlagType(str, is_list=True)
    if (dict, str) in containers:
        return FlagType(json_object)
    return FlagType(json_or_text) if kinds & {int, Any} else None


def json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_or_text(text), dict):
        raise InputError(f"{text!r:.200} is not a JSON object")
    return value
