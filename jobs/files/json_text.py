"""What `json.loads` needs for text that people typed."""

import json
from typing import Any

from ...params.errors import InputError


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would keep only the last of two values."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise InputError(f"the key {key!r} appears twice in one object")
        members[key] = value
    return members


def cause_of(error: json.JSONDecodeError) -> str:
    """What is wrong, and in which column. Python says only "Expecting value" of the commonest mistakes."""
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
