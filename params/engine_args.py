"""`EngineArgs`: the arguments of `LLM` as a dataclass, as in vLLM."""

import argparse
import dataclasses
from typing import Any, Self

from .config import EngineConfig
from .dataclass_view import dataclass_fields
from .flags import flag_type
from .harmless import HARMLESS_TYPES

_Fields: Any = dataclasses.make_dataclass(
    "EngineArgs",
    [
        *(field for field in dataclass_fields(EngineConfig) if field[0] != "hf_token"),
        ("hf_token", bool | str | None, dataclasses.field(default=None, repr=False)),
        *((name, kind, None) for name, kind in HARMLESS_TYPES.items() if name not in EngineConfig.__struct_fields__),
    ],
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """For `LLM(**dataclasses.asdict(args))` or `LLM.from_engine_args(args)`, which check the values."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a flag for each field to `parser`. A flag that is left out gives the field's default."""
        for field in dataclasses.fields(EngineArgs):
            if flag := flag_type(field.type):
                options: dict[str, Any] = {"type": flag.convert, "nargs": "+" if flag.is_list else None}
                parser.add_argument(
                    f"--{field.name.replace('_', '-')}",
                    default=None if field.default is dataclasses.MISSING else field.default,
                    **({"action": argparse.BooleanOptionalAction} if flag.convert is bool else options),
                )
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Take the engine's arguments from `args`, and ignore the script's own flags."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})
