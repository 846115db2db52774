"""Flat columns: each field of a struct is a column of its own, named like `parsed.city`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...params.errors import InputError
from ...params.spelling import require_known


class Column(NamedTuple):
    path: tuple[str, ...]
    """The name of an output column, followed by the names of any nested struct fields."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def values(self, rows: pa.RecordBatch) -> list[Any]:
        array = rows[self.path[0]]
        for name in self.path[1:]:
            array = pc.struct_field(array, [array.type.get_field_index(name)])
        if array.type == pa.float32():  # Widened, its 0.1 would be 0.10000000149011612.
            array = array.cast(pa.string()).cast(pa.float64())
        try:
            return list(array.to_pylist(maps_as_pydicts="strict"))
        except (ValueError, OverflowError, KeyError) as error:
            raise InputError(f"cannot export {self.name!r}: {error}; leave it out with --columns") from None


def flat_columns(schema: pa.Schema, wanted: Sequence[str]) -> list[Column]:
    """Return the flattened columns to export: all of them, or those in `wanted`, in that order.

    An entry of `wanted` may name a struct, which selects all its fields, or several columns separated by commas.
    """
    leaves = [leaf for field in schema for leaf in _leaves((field.name,), field.type)]
    named: dict[str, list[Column]] = {}
    for leaf in leaves:
        for depth in range(len(leaf.path)):
            named.setdefault(".".join(leaf.path[: depth + 1]), []).append(leaf)
    names = [name for text in wanted for name in ([text] if text in named else map(str.strip, text.split(",")))]
    require_known("column", names, named)
    columns = list(dict.fromkeys(leaf for name in names for leaf in named[name])) or leaves
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            raise InputError(f"a column and a struct's field would both be named {name!r}; pick others with --columns")
    return columns


def _leaves(path: tuple[str, ...], kind: pa.DataType) -> Iterator[Column]:
    if pa.types.is_struct(kind) and kind.num_fields:
        for field in kind:
            yield from _leaves((*path, field.name), field.type)
    else:
        yield Column(path)
