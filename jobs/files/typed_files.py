"""Reads hand-written text, YAML and JSON files. A mistake raises an InputError that names its line."""

import json
import re
from pathlib import Path
from typing import Any

import webencodings

from ...params.errors import InputError
from .json_text import cause_of, unique_keys
from .paths import scrubbed
from .yaml_values import parse_yaml

MAX_FILE_BYTES = 16 * 2**20

_JSON_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|[{}]')


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {scrubbed(str(path))}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"the {what} {path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text: str = webencodings.decode(content, "utf-8", errors="strict")[0]  # A byte order mark wins.
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"the {what} {path} is not UTF-8 text at line {line}; save it as UTF-8") from None
    if "\0" in text[:2]:
        raise InputError(f"the {what} {path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_yaml(path: Path, what: str, annotation: Any) -> Any:
    """Read a YAML file whose content has the type `annotation`."""
    text = read_text(path, what)
    try:
        return parse_yaml(text, annotation)
    except ValueError as error:
        raise InputError(f"{path}, {error}") from None


def read_json(path: Path, what: str) -> Any:
    text = read_text(path, what)
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: {cause_of(error)}" if text.strip() else "it is empty"
        raise InputError(f"the {what} {path} is not valid JSON: {cause}") from None
    except RecursionError:
        raise InputError(f"the {what} {path} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the {what} {path} is not valid JSON: {_repeated_key(text) or error}") from None


def _repeated_key(text: str) -> str | None:
    """Return a message with the first duplicate key and its line, or None. `json.loads` gives its hook no line."""
    open_objects: list[set[str]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            open_objects.append(set())
        elif token[0] == "}":
            open_objects.pop()
        elif token["colon"]:
            if (key := json.loads(token["string"])) in open_objects[-1]:
                line = text.count("\n", 0, token.start()) + 1
                return f"the key {key!r} appears twice in one object: line {line}"
            open_objects[-1].add(key)
    return None
