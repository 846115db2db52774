"""The types of the `parsed` column. Each converts a JSON value to an Arrow cell without loss, or raises `Misfit`."""

import datetime
import json
import math
from abc import ABC, abstractmethod
from contextlib import suppress
from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import Any

import msgspec
import pyarrow as pa

from ...params.errors import InputError

_json_encoder = msgspec.json.Encoder(decimal_format="number")


class Misfit(InputError):
    """An answer is valid, but its column's type cannot hold one of its values exactly."""

    def __init__(self, place: str, value: Any, kind: object) -> None:
        shown = json.dumps(value, default=str) if not isinstance(value, Decimal) else str(value)
        super().__init__(f"the answer meets its schema, but {place} cannot hold {shown:.60} as {kind}")


class ParsedType(ABC):
    arrow: pa.DataType

    def from_text(self, text: str) -> Any:
        """Convert an answer's JSON text to a cell. Numbers are parsed as decimals, so that no digit is lost
        unnoticed.
        """
        return self.cell(json.loads(text, parse_float=Decimal), "parsed")

    def cell(self, value: Any, place: str) -> Any:
        return None if value is None else self._convert(value, place)

    @abstractmethod
    def _convert(self, value: Any, place: str) -> Any: ...


class JsonText(ParsedType):
    """The column type that stores values as JSON text, for schemas that no single Arrow type fits."""

    arrow = pa.string()

    def from_text(self, text: str) -> str:
        return text.strip()

    def _convert(self, value: Any, place: str) -> str:
        try:
            return msgspec.json.format(_json_encoder.encode(value), indent=0).decode()
        except UnicodeEncodeError:
            raise Misfit(place, value, "UTF-8") from None


class Boolean(ParsedType):
    arrow = pa.bool_()

    def _convert(self, value: Any, place: str) -> bool:
        if not isinstance(value, bool):
            raise Misfit(place, value, self.arrow)
        return value


class Integer(ParsedType):
    INT64 = range(-(2**63), 2**63)
    DECIMAL128 = range(1 - 10**38, 10**38)

    def __init__(self, *, wide: bool = False) -> None:
        self.arrow, self._range = (pa.decimal128(38, 0), self.DECIMAL128) if wide else (pa.int64(), self.INT64)

    def _convert(self, value: Any, place: str) -> int:
        # To JSON Schema, 1.0 and 1e3 are integers.
        if (
            type(value) not in (int, Decimal)
            or not self._range.start <= value < self._range.stop
            or value != int(value)
        ):
            raise Misfit(place, value, self.arrow)
        return int(value)


class Number(ParsedType):
    arrow = pa.float64()

    def _convert(self, value: Any, place: str) -> float:
        """Convert a number to a float. Fractions round as in any JSON reader, but a whole number must keep its
        digits.
        """
        if type(value) in (int, Decimal):
            exact = Decimal(value)
            nearest = float(exact)
            if math.isfinite(nearest) and (nearest != 0 or exact == 0):
                is_fraction = exact != exact.to_integral_value()
                if is_fraction or exact in (Decimal(nearest), Decimal(repr(nearest))):
                    return nearest
        raise Misfit(place, value, self.arrow)


class FixedPoint(ParsedType):
    """The column type of a Decimal with declared decimal places. An answer may give it as a number or a string."""

    MAX_DIGITS = 38

    def __init__(self, precision: int, scale: int) -> None:
        self.arrow = pa.decimal128(precision, scale)
        self._exactly = Context(precision, traps=[Inexact, InvalidOperation])

    def _convert(self, value: Any, place: str) -> Decimal:
        with suppress(ArithmeticError):
            if type(value) in (int, Decimal, str) and (number := Decimal(value)).is_finite():
                return self._exactly.quantize(number, Decimal(1).scaleb(-self.arrow.scale))
        raise Misfit(place, value, self.arrow)


class String(ParsedType):
    arrow = pa.string()

    def _convert(self, value: Any, place: str) -> str:
        try:
            str.encode(value)  # An escape can spell half of a surrogate pair, which UTF-8 cannot.
        except (TypeError, UnicodeEncodeError):
            raise Misfit(place, value, self.arrow) from None
        return str(value)


class Date(ParsedType):
    arrow = pa.date32()

    def _convert(self, value: Any, place: str) -> datetime.date:
        try:
            return datetime.date.fromisoformat(value)
        except (TypeError, ValueError):
            raise Misfit(place, value, "a date") from None


class List(ParsedType):
    def __init__(self, items: ParsedType) -> None:
        self._items = items
        self.arrow = pa.list_(pa.field("element", items.arrow))

    def _convert(self, value: Any, place: str) -> list[Any]:
        if not isinstance(value, list):
            raise Misfit(place, value, "a list")
        return [self._items.cell(item, f"{place}[{index}]") for index, item in enumerate(value)]


class Map(ParsedType):
    def __init__(self, values: ParsedType) -> None:
        self._values = values
        self.arrow = pa.map_(pa.string(), values.arrow)

    def _convert(self, value: Any, place: str) -> list[tuple[str, Any]]:
        if not isinstance(value, dict):
            raise Misfit(place, value, "a map")
        return [(String().cell(key, place), self._values.cell(item, f"{place}.{key}")) for key, item in value.items()]


class Struct(ParsedType):
    def __init__(self, fields: dict[str, ParsedType]) -> None:
        self._fields = fields
        self.arrow = pa.struct({name: field.arrow for name, field in fields.items()})

    def _convert(self, value: Any, place: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise Misfit(place, value, "a struct")
        for key in value.keys() - self._fields.keys():
            raise Misfit(place, key, "one of its fields")
        return {key: self._fields[key].cell(item, f"{place}.{key}") for key, item in value.items()}
