"""Reads the files that people type: a job's YAML, a schema, a grammar."""

import io
import json
import re
from pathlib import Path
from typing import Any

from ..inputs.json_text import cause_of, unique_keys
from ..storage.paths import absolute, model_location, scrubbed
from .task import CONSTRAINT_FIELDS
from .yaml_values import parse_yaml

MAX_FILE_BYTES = 16 * 2**20

_JSON_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|[{}]')


def read_job(path: Path) -> dict[str, Any]:
    """`BatchJob`'s arguments. Paths in the file are relative to it."""
    job = _read_json(path, "job file") if path.suffix.lower() == ".json" else _read_yaml(path)
    if not isinstance(job, dict):
        raise ValueError(f"{path} must hold keys and values, such as `model: NAME`")
    engine, params = _section(job, "engine"), _section(job, "sampling_params")
    for section, key in ((job, "input"), (job, "output"), (engine, "allowed_local_media_path")):
        # An empty one allows no folder, as in vLLM.
        if isinstance(section.get(key), str) and (section is job or section[key]):
            section[key] = absolute(section[key], path.parent)
    for section, key in ((job, "model"), (engine, "tokenizer")):
        if isinstance(section.get(key), str):
            section[key] = model_location(section[key], path.parent)
    for constraint in (_section(params, name) for name in CONSTRAINT_FIELDS):
        if isinstance(schema := constraint.get("json"), str) and not schema.lstrip().startswith("{"):
            constraint["json"] = read_schema(Path(absolute(schema, path.parent)))
        if isinstance(grammar := constraint.get("grammar"), str) and ":" not in grammar:  # Every rule has a colon.
            constraint["grammar"] = read_grammar(Path(absolute(grammar, path.parent)))
    return job


def read_schema(path: Path) -> Any:
    schema = _read_json(path, "schema")
    if not isinstance(schema, dict | bool):
        raise ValueError(f"the schema {path} must hold a JSON object")
    return schema


def read_grammar(path: Path) -> str:
    return _read_text(path, "grammar")


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    if not isinstance(section, dict | None):
        raise ValueError(f"{key} must hold keys and values, got {section!r:.80}")
    return section or {}


def _read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the {what} {scrubbed(str(path))}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"the {what} {path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"the {what} {path} is not UTF-8 text at line {line}; save it as UTF-8") from None


def _read_yaml(path: Path) -> Any:
    text = _read_text(path, "job file")
    try:
        return parse_yaml(text)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _read_json(path: Path, what: str) -> Any:
    text = _read_text(path, what)
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: {cause_of(error)}" if text.strip() else "it is empty"
        raise ValueError(f"the {what} {path} is not valid JSON: {cause}") from None
    except RecursionError:
        raise ValueError(f"the {what} {path} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the {what} {path} is not valid JSON: {_repeated_key(text) or error}") from None


def _repeated_key(text: str) -> str | None:
    """Says where the first one is, which `json.loads` does not tell its hook."""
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
