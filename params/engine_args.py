"""`EngineArgs`: the arguments of `LLM` as a dataclass, as in vLLM."""

import argparse
import dataclasses
import json
import typing
from typing import Any, Self

from .config import EngineConfig
from .dataclass_view import dataclass_fields
from .harmless import HARMLESS_VALUES

_OWN = dataclass_fields(EngineConfig)
_Fields: Any = dataclasses.make_dataclass(
    "EngineArgs",
    [*_OWN, *((name, Any, None) for name in HARMLESS_VALUES if name not in EngineConfig.__struct_fields__)],
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """For `LLM(**dataclasses.asdict(args))` or `LLM.from_engine_args(args)`, which check the values."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each field. Those that are left out get the field's default."""
        for field in dataclasses.fields(EngineArgs):
            kinds = {field.type, *typing.get_args(field.type)}
            options: dict[str, Any] = {"default": None if field.default is dataclasses.MISSING else field.default}
            if bool in kinds or (Any in kinds and field.name.startswith(("enable_", "disable_", "skip_", "use_"))):
                options["action"] = argparse.BooleanOptionalAction
            elif dict in map(typing.get_origin, kinds):
                options["type"] = json.loads
            elif typing.get_origin(field.type) is tuple:
                options["nargs"] = "+"
            else:
                options["type"] = str if str in kinds else _number_or_text
            parser.add_argument(f"--{field.name.replace('_', '-')}", **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The script's own flags in `args` are left out."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


def _number_or_text(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
