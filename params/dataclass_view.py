"""Lets `dataclasses.asdict` and `vars` read a msgspec Struct, as they read vLLM's outputs."""

import dataclasses
from typing import Any, TypeVar

import msgspec

StructType = TypeVar("StructType", bound=type[msgspec.Struct])


class WithVars:
    """Gives a msgspec Struct a `__dict__`, built on demand, so that `vars()` works on it."""

    __slots__ = ()

    @property
    def __dict__(self: Any) -> dict[str, Any]:  # type: ignore[override]
        return msgspec.structs.asdict(self)


def dataclass_fields(struct: type[msgspec.Struct]) -> list[tuple[str, Any, Any]]:
    """Return a Struct's fields in the form that `dataclasses.make_dataclass` takes."""
    return [(field.name, field.type, _default(field)) for field in msgspec.structs.fields(struct)]


def also_dataclass(struct: StructType) -> StructType:
    """Make `dataclasses.asdict` and `fields` accept a Struct class. msgspec still treats it as a Struct."""
    twin = dataclasses.make_dataclass(struct.__name__, dataclass_fields(struct))
    for name in ("__dataclass_fields__", "__dataclass_params__"):
        setattr(struct, name, getattr(twin, name))
    return struct


def _default(field: msgspec.structs.FieldInfo) -> Any:
    if field.default_factory is not msgspec.NODEFAULT:
        return dataclasses.field(default_factory=field.default_factory)
    return dataclasses.field() if field.required else dataclasses.field(default=field.default)
