"""A step's `where`: a DuckDB expression that depends on nothing but the cells of one row."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from ...params.errors import InputError, first_line
from ...params.spelling import suggestion
from .step import Batch

MAX_CHARACTERS = 1_000_000

_OTHER_ROWS = "other rows or tables"
_CLOCK = "the clock, chance or the session"
_REFUSED_NODES = ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE")
_CLOCK_KEYWORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")


class Condition:
    """A step's `where` expression, checked against the schema of its rows. It is thread-safe."""

    def __init__(self, text: str, schema: pa.Schema) -> None:
        self._text, nodes = text, list(_parse(text))
        known = {name.casefold(): name for name in schema.names}
        names = column_names(text)
        if cause := next(filter(None, map(_impurity, nodes)), None):
            raise InputError(f"where may use only the cells of one row, but {cause}")
        for name in (name for name in names if name.casefold() not in known):
            if name.casefold() in _CLOCK_KEYWORDS:
                raise InputError(f"where may use only the cells of one row, but {name} depends on {_CLOCK}")
            raise InputError(
                f"where names {name!r}, which is no column or earlier step; {suggestion(name, schema.names)}"
            )
        self.columns = list(dict.fromkeys(known[name.casefold()] for name in names))
        try:
            kind = self._query(schema.empty_table(), 0).types[0]
        except duckdb.Error as error:
            raise InputError(f"where is not valid: {first_line(error)}") from None
        if str(kind) != "BOOLEAN":
            raise InputError(f"where must be true or false, but its type is {kind}")

    def evaluate(self, batch: Batch) -> list[bool | str]:
        """Return, for each row, the expression's truth value, or an error message if it fails on that row."""
        count = len(batch.keys)
        try:
            return [bool(value) for (value,) in self._query(batch.rows, count).fetchall()]
        except duckdb.Error as error:
            if count == 1:
                return [f"where failed: {first_line(error)}"]
        return self.evaluate(batch.take(range(count // 2))) + self.evaluate(batch.take(range(count // 2, count)))

    def _query(self, rows: pa.Table, count: int) -> duckdb.DuckDBPyRelation:
        table = pa.table({name: rows[name] for name in self.columns} or {"none": pa.nulls(count)})
        return _database().cursor().from_arrow(table).project(duckdb.SQLExpression(self._text))


def column_names(text: str) -> list[str]:
    """Return the top-level column names that a SQL expression refers to."""
    nodes = list(_parse(text))
    lambdas = (node["lhs"] for node in nodes if node["class"] == "LAMBDA")
    parameters = {each["column_names"][0] for lhs in lambdas for each in _nodes(lhs) if "column_names" in each}
    # In `text.lower()`, the parser takes the column for the function's schema.
    firsts = (node.get("column_names", [node.get("catalog") or node.get("schema")])[0] for node in nodes)
    return list(dict.fromkeys(name for name in firsts if name and name not in {*parameters, "main", "system"}))


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    """Return a database that can open no file, load no extension and change no setting."""
    closed = dict.fromkeys(("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions"), "0")
    database = duckdb.connect(config={**closed, "threads": "1", "memory_limit": "1GB", "temp_directory": ""})
    return database.execute("SET GLOBAL TimeZone = 'UTC'; SET lock_configuration = true")


def _parse(text: str) -> Iterator[dict[str, Any]]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"where has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    try:
        query = f"SELECT {duckdb.SQLExpression(text)}"
        [(tree,)] = _database().cursor().execute("SELECT json_serialize_sql(?)", [query]).fetchall()
        return _nodes(json.loads(tree))
    except (duckdb.Error, RecursionError) as error:
        raise InputError(f"where is not one SQL expression: {first_line(error)}") from None


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield from [node] if "class" in node else []
            pending += reversed(node.values())
        elif isinstance(node, list):
            pending += reversed(node)


def _impurity(node: dict[str, Any]) -> str | None:
    """Return why an expression node depends on more than its own row, or None if it does not."""
    if node["class"] in _REFUSED_NODES:
        return f"it has a {node['class'].lower().replace('_', ' ')}, which depends on {_OTHER_ROWS}"
    name = node.get("function_name", "").lower()
    arguments = len(node.get("arguments", node.get("children", ()))) + bool(node.get("schema"))
    if (name, arguments) == ("age", 1):
        return f"age() of one value depends on {_CLOCK}"
    cause = _function_impurity(name) if name else None
    return cause and f"{name}() depends on {cause}"


@functools.cache
def _function_impurity(name: str) -> str | None:
    if name == "unnest":
        return _OTHER_ROWS
    overloads = _functions().get(name, [])
    if overloads and not any(kind in ("scalar", "macro") for kind, *_ in overloads):
        return _OTHER_ROWS
    for _, stability, parameters, definition in overloads:
        if (stability == "VOLATILE" and name != "error") or (stability == "CONSISTENT_WITHIN_QUERY" and not parameters):
            return _CLOCK
        for node in _parse(definition) if definition and not name.startswith("current_") else ():
            if node.get("column_names", [""])[0] in _CLOCK_KEYWORDS:
                return _CLOCK
            if node["class"] in _REFUSED_NODES:
                return _OTHER_ROWS
            if (inner := node.get("function_name", name)) != name and (cause := _function_impurity(inner)):
                return cause
    return None


@functools.cache
def _functions() -> dict[str, list[tuple[str, str, list[str], str | None]]]:
    """Return the overloads of DuckDB's functions by name: kind, stability, parameters, and a macro's definition."""
    query = """
        SELECT function_name, list((function_type, stability, parameters, macro_definition))
        FROM duckdb_functions() WHERE function_type NOT IN ('table_macro', 'pragma') GROUP BY function_name
    """
    return dict(_database().cursor().execute(query).fetchall())
