"""A job file's YAML as values. PyYAML's own types would read `1:4` as 64, `010` as 8 and the choice `no` as False."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import yaml

from ...params.errors import InputError

MAX_VALUES = 1_000_000
MAX_TEXT = 64 * 2**20
"""Both count what an alias stands for, each time that it is used."""

# Under these keys `no`, `1.0` and `007` are the text that was typed.
_TEXT_KEYS = frozenset(
    {"model", "tokenizer", "revision", "input", "output", "prompt", "system", "messages_column", "params_column"}
    | {"output_prefix", "choice", "regex", "grammar", "whitespace_pattern", "stop", "bad_words"}
    | {"image_columns", "allowed_local_media_path", "allowed_media_domains"}
    | {"source_column", "source", "lora", "input_encoding", "csv_delimiter"}
)
_TEXT_KEYWORDS = frozenset({"type", "required", "title", "description", "pattern", "format"})
_NUMBER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*|(?=\.[0-9]))(?P<fraction>(\.[0-9]*)?([eE][-+]?[0-9]+)?)")

_Reader = Callable[[yaml.Node, str], Any]
"""From a node, and the key that it stands under, to its value."""

_STANDARD = "tag:yaml.org,2002:"
_TAGS_OF_EVENT: dict[type, tuple[str, ...]] = {
    yaml.ScalarEvent: ("str", "int", "float", "bool", "null", "merge"),
    yaml.SequenceStartEvent: ("seq",),
    yaml.MappingStartEvent: ("map",),
}


def parse_yaml(text: str, key: str = "") -> Any:
    """As the value of `key` in a job file, or as a whole one. A mistake is an InputError that starts with its line."""
    try:
        node = _Composer(text).document()
        return node and _value(node, key, in_schema=False)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"line {line}: YAML does not allow the character U+{error.character:04X}") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(_explained(error, text)) from None


def _explained(error: yaml.MarkedYAMLError, text: str) -> str:
    assert error.problem_mark is not None
    problem = str(error.problem)
    if error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context}, line {error.context_mark.line + 1})"
    if ":\xa0" in text:
        problem += "; the file has a no-break space after a colon, where YAML needs a plain one"
    elif problem.startswith("found character '\\t'"):
        problem += "; YAML is indented with spaces, not tabs"
    elif problem.startswith("found character '`'"):
        problem += "; remove a Markdown fence, and put text that starts with ` in quotes"
    elif problem.startswith(("mapping values are not allowed", "expected <block end>", "expected text")):
        problem += "; put text that has `: ` or starts with a brace in quotes"
    return f"line {error.problem_mark.line + 1}: {problem}"


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark) from None


class _Tagged(yaml.ScalarNode):
    """A scalar whose type was stated, as in `!!str 5`."""

    stated: Any


class _Composer(yaml.SafeLoader):
    """Refuses the tags that a job has no use for, and measures what the aliases will expand to."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._text = 0
        self._size_of_anchor: dict[str, tuple[int, int]] = {}

    def document(self) -> yaml.Node | None:
        try:
            return self.get_single_node()
        except RecursionError:
            _refuse("the values are nested too deeply", self.get_mark())
        except (ValueError, OverflowError) as error:  # From an escape such as \UFFFFFFFF.
            _refuse(str(error), self.get_mark())

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        values, text = self._values, self._text
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._size_of_anchor:
                _refuse(f"*{event.anchor} is inside the value that it stands for", event.start_mark)
            self._grow(*self._size_of_anchor[event.anchor], event)
            return node
        self._grow(1, len(getattr(event, "value", "")), event)
        if isinstance(node, yaml.ScalarNode) and not node.value.isascii():
            node.value = _with_pairs_joined(node)
        if event.tag is not None:
            node = self._tagged(node, event)
        if event.anchor is not None:
            self.anchors[event.anchor] = node
            self._size_of_anchor[event.anchor] = self._values - values, self._text - text
        return node

    def _grow(self, values: int, text: int, event: Any) -> None:
        self._values, self._text = self._values + values, self._text + text
        if self._values > MAX_VALUES or self._text > MAX_TEXT:
            limit = f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_TEXT // 2**20} MiB of text"
            _refuse(f"with its aliases expanded, the file is past the limit of {limit}", event.start_mark)

    def _tagged(self, node: Any, event: Any) -> Any:
        name, shown = event.tag.removeprefix(_STANDARD), event.tag.replace(_STANDARD, "!!")
        if not event.tag.startswith(_STANDARD) or name not in _TAGS_OF_EVENT[type(event)]:
            _refuse(f"the tag {shown} is not supported here; put text that starts with ! in quotes", event.start_mark)
        if name in ("seq", "map", "merge"):
            return node
        tagged = _Tagged(node.tag, node.value, node.start_mark, node.end_mark)
        try:
            tagged.stated = self.construct_object(node)
        except (ValueError, LookupError):
            _refuse(f"{node.value!r:.80} is no {shown}", event.start_mark)
        return tagged


def _with_pairs_joined(node: yaml.ScalarNode) -> str:
    """JSON escapes an emoji as two surrogates, and PyYAML leaves them apart."""
    try:
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeDecodeError:
        _refuse("half of a surrogate pair is not text", node.start_mark)


def _value(node: yaml.Node, key: str, in_schema: bool) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, key, in_schema)
    try:
        if not in_schema and (key == "examples" or (key == "choice" and isinstance(node, yaml.MappingNode))):
            return _cells(node, key)
        if isinstance(node, yaml.SequenceNode):
            is_text = key in (_TEXT_KEYWORDS if in_schema else _TEXT_KEYS)
            return [
                item.value if is_text and type(item) is yaml.ScalarNode else _value(item, key, in_schema)
                for item in node.value
            ]
        if key in _TEXT_KEYS and not in_schema:
            _refuse(f"expected text for {key}", node.start_mark)
        return _mapping(node, partial(_value, in_schema=in_schema or key == "json"))
    except RecursionError:  # Aliases nest deeper than the text does.
        _refuse("the values are nested too deeply", node.start_mark)


def _scalar(node: yaml.ScalarNode, key: str, in_schema: bool) -> Any:
    if isinstance(node, _Tagged):
        return node.stated
    is_null = node.tag.endswith(":null")
    if node.style is not None or (in_schema and key == "type"):
        return node.value
    if key in (_TEXT_KEYWORDS if in_schema else _TEXT_KEYS) and node.value not in (("true", "false") * in_schema):
        return None if is_null else node.value
    if number := _NUMBER.fullmatch(node.value):
        try:
            return float(node.value) if number["fraction"] else int(node.value)
        except ValueError:
            _refuse("the number has too many digits", node.start_mark)
    if node.tag.endswith(":bool") and (not in_schema or node.value.lower() in ("true", "false")):
        return yaml.SafeLoader.bool_values[node.value.lower()]
    return None if is_null else node.value


def _cells(node: yaml.Node, key: str, *, is_json: bool = False) -> Any:
    """Examples and descriptions are the text that was typed. An answer that has keys or items is read as JSON is."""
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, "" if is_json else "prompt", in_schema=is_json)
    read = partial(_cells, is_json=is_json or key == "answer")
    return [read(item, "") for item in node.value] if isinstance(node, yaml.SequenceNode) else _mapping(node, read)


def _mapping(node: yaml.Node, read: _Reader) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            _refuse("expected text for a key", key.start_mark)
        if key.tag.endswith(":merge"):
            merged |= _merged(item, read, key)
        elif key.value in own:
            _refuse(f"{key.value} is set twice", key.start_mark)
        else:
            own[key.value] = read(item, key.value)
    return merged | own


def _merged(node: yaml.Node, read: _Reader, key: yaml.Node) -> dict[str, Any]:
    """Of a list of mappings, the first that has a key wins."""
    merged: dict[str, Any] = {}
    for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if not isinstance(source, yaml.MappingNode):
            _refuse("<< takes keys and values, or a list of those, such as [*a, *b]", key.start_mark)
        for name, value in _mapping(source, read).items():
            merged.setdefault(name, value)
    return merged
