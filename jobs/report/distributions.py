"""The distribution of values in the valid answers, field by field."""

import datetime
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from .tallies import Counts, Spread
from .values import label

MAX_FIELDS = 200
MAX_DEPTH = 8
COMMONEST = 100
"""The most values of one field that the JSON report lists."""


class Field:
    """Statistics of the values of one field of the answers, such as `tools[].name`. Their types may be mixed."""

    def __init__(self, name: str, kind: pa.DataType, parent: "Field | None" = None) -> None:
        """Start an empty tally. `kind`, the field's Arrow type, tells a map from a struct and a date from text."""
        self.name, self.kind = name, kind
        self.count = self.nulls = 0
        self.values: Counts[str] = Counts()
        """Counts of the field's strings, numbers and booleans, or of a map's keys."""
        self.numbers, self.days, self.lengths, self.sizes = Spread(), Spread(), Spread(), Spread()
        """The distributions of the field's numbers, dates, string lengths and array sizes."""
        self.objects = 0
        self.is_cut_short = False
        """Whether some nested fields were not tallied because of MAX_FIELDS or MAX_DEPTH."""
        self._children: dict[tuple[str, str], Field] = {}
        self._depth: int = parent._depth + 1 if parent else 0
        self._family: list[Field] = parent._family if parent else []
        self._family.append(self)

    def add(self, values: list[Any]) -> None:
        self.count += len(values)
        self.nulls += sum(value is None for value in values)
        self.values.add([label(value) for value in values if isinstance(value, str | int | float)])
        self.numbers.add([each for each in values if type(each) in (int, float) and abs(each) <= sys.float_info.max])
        texts = [value for value in values if isinstance(value, str)]
        self.lengths.add(list(map(len, texts)))
        if pa.types.is_date(self.kind):
            self.days.add([datetime.date.fromisoformat(text).toordinal() for text in texts])
        if arrays := [value for value in values if isinstance(value, list)]:
            self.sizes.add(list(map(len, arrays)))
            if items := self._child("[]", "", self.kind.value_type if pa.types.is_list(self.kind) else pa.null()):
                items.add(list(chain.from_iterable(arrays)))
        if objects := [value for value in values if isinstance(value, dict)]:
            self._add_objects(objects)

    def walk(self) -> Iterator["Field"]:
        """Yield this field and its nested fields, skipping plain objects, which their own fields fully describe."""
        if self.objects < self.count or self.values.total:
            yield self
        for child in self._children.values():
            yield from child.walk()

    @property
    def has_untallied_fields(self) -> bool:
        return any(field.is_cut_short for field in self._family)

    def as_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "nulls": self.nulls,
            "distinct": len(self.values.counts) if self.values.is_exact else None,
            "values": dict(self.values.counts.most_common(COMMONEST)),
            "numbers": self.numbers.as_json(),
            "characters": self.lengths.as_json(),
            "items": self.sizes.as_json(),
        }

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        earlier, self.objects = self.objects, self.objects + len(objects)
        if pa.types.is_map(self.kind):
            self.values.add([label(key) for each in objects for key in each])
            if child := self._child(".", "*", self.kind.item_type):
                child.add([value for each in objects for value in each.values()])
            return
        kinds = {field.name: field.type for field in self.kind} if pa.types.is_struct(self.kind) else {}
        known = [key for joint, key in self._children if joint == "."]
        for key in dict.fromkeys(chain(kinds, known, *objects)):
            if child := self._child(".", key, kinds.get(key, pa.null())):
                if not child.count:  # An absent key counts as a null.
                    child.count = child.nulls = earlier
                child.add([each.get(key) for each in objects])

    def _child(self, joint: str, key: str, kind: pa.DataType) -> "Field | None":
        if (joint, key) not in self._children:
            if len(self._family) > MAX_FIELDS or self._depth == MAX_DEPTH:
                self.is_cut_short = True
                return None
            name = self.name + joint + key if self._depth or joint != "." else key
            self._children[joint, key] = Field(name, kind, self)
        return self._children[joint, key]
