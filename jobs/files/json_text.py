"""Stricter checks and clearer error messages for hand-written JSON."""

import json
from typing import Any

from ...params.errors import InputError


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse duplicate keys. This is an `object_pairs_hook` for `json.loads`."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise InputError(f"the key {key!r} appears twice in one object")
        members[key] = value
    return members


def cause_of(error: json.JSONDecodeError) -> str:
    """Describe a JSON syntax error and its column, more helpfully than Python's "Expecting value"."""
    before, after = error.doc[max(0, error.pos - 100) : error.pos].rstrip(), error.doc[error.pos : error.pos + 3]
    if after.startswith(("//", "/*", "#")):
        cause = "JSON allows no comment"
    elif after == "```":
        cause = "remove the Markdown fence"
    elif before.endswith(",") and after.startswith(("}", "]")):
        cause = f"remove the comma before the {after[0]}"
    else:
        cause = error.msg.removesuffix(" at")
    return f"{cause} at column {error.colno}"
