"""JSON Lines, and JSON arrays of objects, as Arrow tables.

pyarrow's own reader turns text into timestamps and rounds large integers.
"""

import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TextIO

import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError
from ..files.json_text import cause_of, unique_keys
from .base import BATCH_BYTES, BATCH_ROWS, COMPRESSED, Format, blaming
from .cells import OPTIONAL_KEY
from .text_streams import is_decoded, open_text

logger = logging.getLogger("rayform")

MAX_STRUCT_FIELDS = 1024  # An object with more keys than this uses them as data.
MAX_DEPTH = 16
MAX_COLUMNS = 16_384
MAX_LINE_BYTES = 256 * 2**20
MAX_MARKUP_BYTES = 16 * 2**20  # Per line, not counting its strings. Parsed, `[],` takes twenty times its size.
READ_CHARACTERS = 2**16

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_SIGN = re.compile(r"\S")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]|(?P<half>ud[89a-f]))", re.IGNORECASE)


class JsonLines(Format):
    """The reader of JSON Lines and JSON arrays. A scan reads every record, since any may change a column's type."""

    name = "JSON"
    suffixes = f"(jsonl|ndjson|json){COMPRESSED}"
    rank = 20
    may_be_empty = True

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        shape, counts = Shape(), []
        for path in paths.values():
            counts.append(0)
            with blaming(path, self.name):
                for number, _, record in _records(self.filesystem, path):
                    shape.observe(record)
                    if shape.width > MAX_COLUMNS:
                        raise InputError(f"line {number} brings the input past the limit of {MAX_COLUMNS:,} columns")
                    counts[-1] += 1
        self._schema = shape.schema(self.columns.text)
        return counts, self._schema

    def tables(self, path: str) -> Iterator[pa.Table]:
        rows, size = [], 0
        for _, length, record in _records(self.filesystem, path):
            rows.append(record)
            size += length
            if len(rows) == BATCH_ROWS or size >= BATCH_BYTES:
                table, rows, size = _table_of(rows, self._schema), [], 0
                yield table
        if rows:
            yield _table_of(rows, self._schema)


def _records(filesystem: fs.FileSystem, path: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield the line number, length and value of each object: a line, or an item of a `.json` file's array."""
    if re.search(rf"\.json{COMPRESSED}$", path, re.IGNORECASE):
        with open_text(filesystem, path, "utf-8") as file:
            if (array := _Array(file)).take("["):
                yield from array.records()
                return
    for number, line in numbered_lines(filesystem, path):
        if (record := record_of(line, number)) is not None:
            yield number, len(line), record


class _Array:
    """Reads a JSON array one item at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._line, self._position = file, 1, 0
        self._text = file.read(READ_CHARACTERS).removeprefix("\ufeff")

    def take(self, sign: str) -> bool:
        """Skip whitespace, consume `sign` if it comes next, and return whether it did."""
        while True:
            self._pass(found.start() if (found := _SIGN.search(self._text, self._position)) else len(self._text))
            if self._position < len(self._text) or not self._read_more():
                break
        if is_next := self._text.startswith(sign, self._position):
            self._position += len(sign)
        return is_next

    def records(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        is_closed = self.take("]")
        while not is_closed:
            yield self._record()
            if not (is_closed := self.take("]")) and not self.take(","):
                cause = "lacks a comma" if self._position < len(self._text) else "ends the file before the array's ]"
                raise InputError(f"line {self._line} {cause}")
        if self.take("") and self._position < len(self._text):
            raise InputError(f"line {self._line} goes on after the array; a file holds one array, or JSON Lines")

    def _record(self) -> tuple[int, int, dict[str, Any]]:
        if self.take("]"):
            raise InputError(f"line {self._line}: remove the comma before the ]")
        while True:
            try:
                record, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    line = self._line + self._text.count("\n", self._position, error.pos)
                    raise InputError(f"line {line} is not valid JSON: {cause_of(error)}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"the item at line {self._line}: {error}") from None
        line, text = self._line, self._text[self._position : end]
        _require_text(text, f"the item at line {line}")
        if not isinstance(record, dict):
            raise InputError(f"the item at line {line} is not an object; each row is one, as in [{{...}}, {{...}}]")
        self._pass(end)
        return line, len(text), record

    def _pass(self, end: int) -> None:
        self._line += self._text.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        _require_small(rest, f"the item at line {self._line}")
        more = self._file.read(max(READ_CHARACTERS, len(rest)))  # Doubling parses a long item only a few times.
        if more:
            self._text, self._position = rest + more, 0
        return bool(more)


def numbered_lines(filesystem: fs.FileSystem, path: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, for `record_of`. The file is UTF-8 unless a byte order mark says otherwise."""
    with open_text(filesystem, path, "utf-8") as file:
        number = 0
        while line := file.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"line {number} is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB")
            line = line.rstrip("\r\n")  # Or an error at its end would be in the next line.
            yield number, line


def record_of(line: str, number: int) -> dict[str, Any] | None:
    """Parse a line from `numbered_lines` as a JSON object. Return None if it is blank; raise InputError if invalid."""
    _require_text(line := line.removeprefix("\ufeff"), f"line {number}")
    if not line or line.isspace():
        return None
    if line.lstrip().startswith("["):
        raise InputError(f"line {number} starts a JSON array, but JSON Lines has one object on each line")
    _require_small(line, f"line {number}")
    try:
        record = json.loads(line, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        advice = "; a .json file holds one array of objects, or one object on each line" * (line.strip() == "{")
        raise InputError(f"line {number} is not one JSON object: {cause_of(error)}{advice}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"line {number}: {error}") from None
    if not isinstance(record, dict):
        raise InputError(f"line {number} is not a JSON object; JSON Lines has one object on each line")
    return record


def _require_small(text: str, where: str) -> None:
    if len(text) > MAX_LINE_BYTES:
        raise InputError(f"{where} is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB")
    if len(text) > MAX_MARKUP_BYTES and len(_STRING.sub('""', text, MAX_MARKUP_BYTES // 2)) > MAX_MARKUP_BYTES:
        raise InputError(f"{where} has more than the limit of {MAX_MARKUP_BYTES // 2**20} MiB outside its strings")


def _require_text(text: str, where: str) -> None:
    if not is_decoded(text):
        raise InputError(f"{where} is not UTF-8 text; save the file as UTF-8")
    if _SURROGATE.search(text) and any(escape["half"] for escape in _ESCAPE.finditer(text)):
        raise InputError(f"{where} has half of a surrogate pair, which is not text")


class Shape:
    """Infers an Arrow type from the JSON values seen at one position in the records, including nested positions."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[str] = set()
        self._values = self._objects = 0
        self._children: dict[str | None, Shape] = {}  # None stands for the items of a list.

    @property
    def width(self) -> int:
        return len(self._children)

    def observe(self, value: Any) -> None:
        self._values += 1
        if value is None:
            return
        kind = type(value).__name__
        if kind == "int" and abs(value) > 2**53:
            kind = "long" if -(2**63) <= value < 2**63 else "huge"
        self._kinds.add(kind)
        self._objects += kind == "dict"
        if kind in ("dict", "list") and self._depth < MAX_DEPTH and not self._is_crowded():
            for key, item in value.items() if kind == "dict" else ((None, item) for item in value):
                if key not in self._children:
                    self._children[key] = Shape(self._depth + 1)
                self._children[key].observe(item)

    def schema(self, text_columns: Collection[str]) -> pa.Schema:
        """Return the Arrow schema of the observed records. `text_columns` are strings, whatever values they hold."""
        return pa.schema(
            {name: pa.string() if name in text_columns else shape._type(str(name)) for name, shape in self._fields()}
        )

    def _fields(self) -> list[tuple[str, "Shape"]]:
        return [(name, shape) for name, shape in self._children.items() if name is not None]

    def _field(self, name: str, shape: "Shape", place: str) -> pa.Field:
        metadata = {OPTIONAL_KEY: b""} if shape._values < self._objects else None
        return pa.field(name, shape._type(f"{place}.{name}"), metadata=metadata)

    def _is_crowded(self) -> bool:
        return self._depth > 0 and len(self._children) > MAX_STRUCT_FIELDS

    def _type(self, place: str) -> pa.DataType:
        for kinds, scalar in _SCALARS:
            if self._kinds <= kinds:
                return scalar
        if self._depth < MAX_DEPTH and not self._is_crowded():
            if self._kinds == {"list"}:
                return pa.list_(self._children.get(None, Shape())._type(f"{place}[]"))
            if self._kinds == {"dict"} and self._children:
                return pa.struct(self._field(name, shape, place) for name, shape in self._fields())
        logger.warning("no one type holds the values of %r in the input, so they are kept as text", place)
        return pa.string()


_SCALARS: list[tuple[set[str], pa.DataType]] = [
    (set(), pa.null()),
    ({"bool"}, pa.bool_()),
    ({"str"}, pa.string()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
]


def _table_of(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    columns = [pa.array([_fitted(row.get(field.name), field.type) for row in rows], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return [_fitted(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _fitted(item, kind.field(key).type) for key, item in value.items()}
    return value
