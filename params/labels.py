"""The labels of a choice, or of a schema that allows only a few values."""

import json
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from .errors import ConstraintError

_MAX_DEPTH = 16


class Label(NamedTuple):
    text: str
    """The label as the model writes it."""
    value: Any
    """The label as a Python value, as it appears in `parsed`."""


def label_name(value: Any) -> str:
    """Return the key of a label in `probabilities`: the text itself, or the JSON of any other value."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def checked_choices(values: Sequence[Any]) -> list[Any]:
    """Validate choices and return them as plain Python values. All must have one type, since one column holds them."""
    plain = [value.item() if hasattr(value, "item") else value for value in values]  # NumPy's scalars.
    kinds = [str if isinstance(each, str) else bool if isinstance(each, bool) else Real for each in plain]
    for index, (value, kind) in enumerate(zip(plain, kinds, strict=True)):
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise ConstraintError(f"choice[{index}] must be a string, a boolean or a finite number, got {value!r:.80}")
        if kind is not kinds[0]:
            raise ConstraintError(f"choice[{index}] must be of the same kind as {plain[0]!r:.80}, got {value!r:.80}")
    return plain


def schema_labels(root: Any) -> dict[str, Label]:
    """Return the labels of a boolean or enum schema, by name. Any other schema gives an empty dict."""
    labels: dict[str, Label] = {}
    for value in _values(root, root, _MAX_DEPTH) or ():
        label = Label(json.dumps(value, ensure_ascii=False), value)
        if labels.setdefault(name := label_name(value), label).text != label.text:
            raise ConstraintError(f"the enum has {name:.80} both as text and as a value, so they cannot be scored")
    return labels


def _values(schema: Any, root: Any, depth: int) -> list[Any] | None:
    if not isinstance(schema, dict) or not depth:
        return None
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return listed
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _values(target, root, depth - 1)
    if isinstance(branches := schema.get("anyOf", schema.get("oneOf")), list):
        found = [_values(branch, root, depth // 2) for branch in branches]
        return None if None in found else [value for values in found for value in values or ()]
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if all(name in ("boolean", "null") for name in types):
        return [value for name in types for value in ([True, False] if name == "boolean" else [None])]
    return None
