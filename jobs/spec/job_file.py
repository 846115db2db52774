"""Reads the files that people type: a job's YAML, a schema, a grammar."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from ..inputs.json_lines import unique_keys
from ..storage.paths import absolute, model_location
from .task import CONSTRAINT_FIELDS

# Under these keys `no`, `1.0` and `007` are the text that was typed.
_TEXT_KEYS = frozenset(
    {"model", "tokenizer", "revision", "input", "output", "prompt", "system", "messages_column", "params_column"}
    | {"output_prefix", "choice", "regex", "grammar", "whitespace_pattern", "stop", "bad_words"}
)
_TEXT_KEYWORDS = frozenset({"type", "required", "title", "description", "pattern", "format"})
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9_]*|(?=\.[0-9]))(?P<fraction>(\.[0-9]*)?([eE][-+]?[0-9]+)?)")


def read_job(path: Path) -> dict[str, Any]:
    """`BatchJob`'s arguments. Paths in the file are relative to it."""
    job = _read_json(path, "job file") if path.suffix == ".json" else _read_yaml(path)
    if not isinstance(job, dict):
        raise ValueError(f"{path} must hold keys and values, such as `model: NAME`")
    for key in ("input", "output"):
        if isinstance(job.get(key), str):
            job[key] = absolute(job[key], path.parent)
    engine, params = _section(job, "engine"), _section(job, "sampling_params")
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
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the grammar {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the grammar {path} is not UTF-8 text; save it as UTF-8") from None


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    if not isinstance(section, dict | None):
        raise ValueError(f"{key} must hold keys and values, got {section!r:.80}")
    return section or {}


def _read_json(path: Path, what: str) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except OSError as error:
        raise ValueError(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the {what} {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {what} {path} is not valid JSON: {error}") from None


def _read_yaml(path: Path) -> Any:
    try:
        node = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        return node and _value(node, key="", in_schema=False)
    except OSError as error:
        raise ValueError(f"cannot read the job file {path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not UTF-8 text at byte {error.position}; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}{_hint(error)}") from None
    except RecursionError:
        raise ValueError(f"{path} nests without end") from None


def _hint(error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark and ":\xa0" in (error.problem_mark.buffer or ""):
        return "; the file has a no-break space after a colon, where YAML needs a plain one"
    if str(error.problem).startswith(("mapping values are not allowed", "expected <block end>", "expected text")):
        return "; put text that has `: ` or starts with a brace in quotes"
    return ""


def _value(node: yaml.Node, key: str, in_schema: bool) -> Any:
    """PyYAML's own types would read `1:4` as 64, `010` as 8, `1e-3` as text and the choice `no` as False."""
    if isinstance(node, yaml.SequenceNode):
        is_text = key in (_TEXT_KEYWORDS if in_schema else _TEXT_KEYS)
        return [
            item.value if is_text and isinstance(item, yaml.ScalarNode) else _value(item, key, in_schema)
            for item in node.value
        ]
    if isinstance(node, yaml.MappingNode):
        if key in _TEXT_KEYS and not in_schema:
            raise yaml.MarkedYAMLError(problem=f"expected text for {key}", problem_mark=node.start_mark)
        return _mapping(node, in_schema or key == "json")
    assert isinstance(node, yaml.ScalarNode)
    is_null = node.tag.endswith(":null")
    if node.style is not None or (in_schema and key == "type"):
        return node.value
    if key in (_TEXT_KEYWORDS if in_schema else _TEXT_KEYS) and node.value not in (("true", "false") * in_schema):
        return None if is_null else node.value
    if number := _NUMBER.fullmatch(node.value):
        return float(node.value) if number["fraction"] else int(node.value)
    if node.tag.endswith(":bool") and (not in_schema or node.value.lower() in ("true", "false")):
        return yaml.SafeLoader.bool_values[node.value.lower()]
    return None if is_null else node.value


def _mapping(node: yaml.MappingNode, in_schema: bool) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="expected text for a key", problem_mark=key.start_mark)
        if key.value in own:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        value = _value(item, key.value, in_schema)
        if key.tag.endswith(":merge") and isinstance(value, dict):
            merged |= value
        else:
            own[key.value] = value
    return merged | own
