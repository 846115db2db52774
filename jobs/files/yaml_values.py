"""Reads YAML 1.2, and takes the type of each plain value from the annotation of the setting that it is for.

YAML's own types would make numbers of the revision `1234567` and of the choice `1.0`.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from ...params.errors import InputError

MAX_VALUES = 1_000_000
MAX_TEXT = 64 * 2**20
"""Limits on a YAML file's values and text, counted with all aliases expanded."""

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*|(?=\.[0-9]))(?P<fraction>(\.[0-9]*)?([eE][-+]?[0-9]+)?)")  # Not 007.
_TAGS = {"scalar": ("str", "int", "float", "bool", "null"), "sequence": ("seq",), "mapping": ("map",)}
_HINTS = {
    "found character '\\t'": "YAML is indented with spaces, not tabs",
    "found character '`'": "remove a Markdown fence, and put text that starts with ` in quotes",
    "mapping values are not allowed": "put text that has `: ` in quotes",
    "expected <block end>": "put text that has `: ` or starts with a brace in quotes",
}


# Annotations for the settings that hold free-form data. `object` is JSON data, and `_other` stands for any other key.
class _Schema:
    type: "Sequence[str] | _Schema"
    required: list[str] | bool
    title: str
    description: str
    pattern: str
    format: str
    const: object
    default: object
    enum: object
    properties: "dict[str, _Schema]"
    _other: "_Schema"


class _Cell:
    _other: "str | _Cell"


class _Example(_Cell):
    answer: str | dict[str, object] | list[object]


EXAMPLES = list[_Example]
_FREE_FORM = {"json": _Schema, "examples": EXAMPLES}


def parse_yaml(text: str, annotation: Any) -> Any:
    """Parse a YAML document whose type is `annotation`. A mistake raises an InputError that starts with its line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer  # type: ignore[assignment]
    try:
        node = yaml.compose(text)
        return node and _value(node, annotation)
    except RecursionError:
        raise InputError("the values are nested too deeply") from None
    except (ValueError, OverflowError):
        raise InputError("a \\U escape is past the end of Unicode") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"line {line}: YAML does not allow the character U+{error.character:04X}") from None
    except MarkedYAMLError as error:
        parts = [f"line {error.problem_mark.line + 1}: {error.problem}"]
        if error.context_mark and error.context_mark.line != error.problem_mark.line:
            parts[0] += f" ({error.context}, line {error.context_mark.line + 1})"
        hints = [hint for start, hint in _HINTS.items() if error.problem.startswith(start)]
        parts += ["a no-break space follows a colon, where YAML needs a plain one"] if ":\xa0" in text else hints
        raise InputError("; ".join(parts)) from None


def _refuse(problem: str, place: Any) -> NoReturn:
    raise MarkedYAMLError(problem=problem, problem_mark=place.start_mark) from None


class _Composer(Composer):
    """A YAML composer that keeps only explicit tags, and limits the size that aliases expand to."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._size_of: dict[Node, tuple[int, int]] = {}
        self._values = self._text = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values, text = self.parser.peek_event(), self._values, self._text
        node = super().compose_node(parent, index)
        if not isinstance(event, AliasEvent):
            node.tag = tag = (event.tag or "").replace("tag:yaml.org,2002:", "!!")
            if tag and tag.removeprefix("!!") not in _TAGS[node.id]:
                _refuse(f"the tag {tag} is not supported here; put text that starts with ! in quotes", event)
            more_values, more_text = 1, len(getattr(event, "value", ""))
        elif node in self._size_of:
            more_values, more_text = self._size_of[node]
        else:
            _refuse(f"*{event.anchor} is inside the value that it stands for", event)
        self._values, self._text = self._values + more_values, self._text + more_text
        self._size_of[node] = self._values - values, self._text - text
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            limit = f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_TEXT // 2**20} MiB of text"
            _refuse(f"with its aliases expanded, the file is past the limit of {limit}", event)
        return node


@functools.cache
def _alternatives(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) in (Union, UnionType):
        return tuple(kind for member in get_args(annotation) for kind in _alternatives(member))
    return (annotation,)


@functools.cache
def _item_type(annotation: Any) -> Any:
    """Return the type of a list's items, or else `annotation` itself."""
    lists = [kind for kind in _alternatives(annotation) if get_origin(kind) in (list, tuple, Sequence)]
    return get_args(lists[0])[0] if lists else annotation


@functools.lru_cache(1024)
def _key_type(annotation: Any, key: str) -> Any:
    """Return the type of the value under `key`: that of a class's field, or that of a mapping's values."""
    for kind in _alternatives(annotation):
        if get_origin(kind) in (dict, Mapping):
            return get_args(kind)[1]
        fields = get_type_hints(kind) if isinstance(kind, type) else {}
        if "_other" in fields:
            return fields.get(key, fields["_other"])
        if key in fields:
            return _FREE_FORM.get(key, fields[key])
    return Any if Any in _alternatives(annotation) else object


def _value(node: Node, annotation: Any, *, is_item: bool = False) -> Any:
    if isinstance(node, SequenceNode):
        return [_value(item, _item_type(annotation), is_item=True) for item in node.value]
    if isinstance(node, MappingNode):
        return _mapping(node, annotation)
    try:
        return _scalar(node, annotation, is_item)
    except UnicodeError:
        _refuse("half of a surrogate pair is not text", node)
    except (ValueError, KeyError):
        _refuse(f"{node.value!r:.80} is no {node.tag}" if node.tag else "the number has too many digits", node)


def _scalar(node: Any, annotation: Any, is_item: bool) -> Any:
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as two surrogates.
    if node.tag:
        readers = {"str": str, "int": int, "float": float, "bool": lambda _: (_WORDS | _SWITCHES)[text.lower()]}
        return None if node.tag == "!!null" else readers[node.tag[2:]](text)  # type: ignore[operator]
    kinds = _alternatives(annotation)
    is_text = str in kinds if is_item else str in (*kinds, _item_type(annotation)) and not {int, bool} & {*kinds}
    words = _WORDS if {object, _Schema} & {*kinds} else _WORDS | _SWITCHES
    if node.style or (is_text and (is_item or _Schema in kinds or _WORDS.get(text.lower(), "") is not None)):
        return text
    if number := _NUMBER.fullmatch(text):
        return float(text) if number["fraction"] else int(text)
    return words.get(text.lower(), text)


def _mapping(node: Node, annotation: Any) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        if not isinstance(key, ScalarNode):
            _refuse("expected text for a key; put text that starts with a brace in quotes", key)
        name = _value(key, str, is_item=True)
        if item.value == "" and item.start_mark.index == key.end_mark.index:
            _refuse(f"the key {name!r:.80} has no value; put text that has a comma or a brace in quotes", key)
        if name == "<<" and not key.style:
            for source in item.value if isinstance(item, SequenceNode) else [item]:
                if not isinstance(source, MappingNode):
                    _refuse("<< takes keys and values, or a list of those, such as [*a, *b]", key)
                merged |= {name: value for name, value in _mapping(source, annotation).items() if name not in merged}
        elif name in own:
            _refuse(f"{name} is set twice", key)
        else:
            own[name] = _value(item, _key_type(annotation, name))
    return merged | own
