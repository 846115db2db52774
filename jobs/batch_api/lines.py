"""Parses and validates the lines of a batch file, as far as that needs no model."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..files.filesystems import locate
from ..files.paths import without_secrets
from ..sources.base import blaming
from ..sources.json_lines import numbered_lines, record_of

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"

_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]++|\\.)*+")')


class Failure(NamedTuple):
    """Why a request has no answer, in OpenAI's terms."""

    message: str
    code: str = "invalid_request"
    status: int = 400


class Line(NamedTuple):
    number: int
    key: str
    """A hash of the line's text, so that its stored result is still found after other lines are edited."""
    custom_id: str | int | None
    size: int
    endpoint: str = COMPLETIONS
    body: dict[str, Any] = {}  # noqa: RUF012
    failure: Failure | None = None

    @property
    def is_chat(self) -> bool:
        return self.endpoint == CHAT

    def failing(self, failure: Failure) -> "Line":
        """Return a copy of this line marked as failed, with a unique key, since another line may have the same text."""
        return self._replace(key=_hash(f"{self.number} {self.key}"), body={}, failure=failure)


def read_lines(location: str) -> Iterator[Line]:
    """Yield each non-blank line of a batch file. A bad line carries its `failure`; a bad file raises InputError."""
    with blaming(without_secrets(location), "a batch file"):
        for number, text in numbered_lines(*locate(location)):
            if line := _line(number, text):
                yield line


def _line(number: int, text: str) -> Line | None:
    line = Line(number, _hash(text.removeprefix("\ufeff")), None, len(text))
    try:
        if (record := record_of(text, number)) is None:
            return None
    except ValueError as error:
        return line._replace(custom_id=_salvaged_id(text)).failing(Failure(str(error), "invalid_json_line"))
    if type(custom_id := record.get("custom_id")) not in (str, int):
        return line.failing(Failure(f"custom_id must be a string, got {custom_id!r:.80}", "invalid_custom_id"))
    line = line._replace(custom_id=custom_id)
    method, url, body = record.get("method", "POST"), record.get("url"), record.get("body")
    if str(method).upper() != "POST":
        return line.failing(Failure(f"method must be POST, got {method!r:.80}", "invalid_method", 405))
    endpoint = "/v1/" + str(url).strip("/").removeprefix("v1/")  # Azure's files have no /v1.
    if endpoint not in (CHAT, COMPLETIONS, EMBEDDINGS):
        message = f"the url {url!r:.200} is not supported, only {CHAT}, {COMPLETIONS} and {EMBEDDINGS}"
        return line.failing(Failure(message, "invalid_url", 404))
    if not isinstance(body, dict):
        return line.failing(Failure(f"body must be a JSON object, got {body!r:.80}"))
    return line._replace(endpoint=endpoint, body=body)


def _salvaged_id(text: str) -> str | None:
    """Extract the custom_id from a line of invalid JSON, so that its failure can be matched to its request."""
    if match := _CUSTOM_ID.search(text):
        with suppress(ValueError):
            return str(json.loads(match[1]).encode().decode())
    return None


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
