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
    """The arguments of `LLM` as a dataclass, as in vLLM.

    The fields are `LLM`'s arguments, which are documented there. Values are validated only when an `LLM` is built.

    Example:
        >>> args = EngineArgs(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048)
        >>> llm = LLM.from_engine_args(args)  # or LLM(**dataclasses.asdict(args))
    """

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a command-line flag for each engine argument.

        Args:
            parser: The parser to add the flags to. A flag that is left out takes the argument's default.

        Returns:
            The same parser.
        """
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
        """Build the engine arguments from parsed command-line flags.

        Args:
            args: The result of `parse_args` on a parser from `add_cli_args`. The script's own flags are ignored.

        Returns:
            The engine arguments, not yet validated.
        """
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})
