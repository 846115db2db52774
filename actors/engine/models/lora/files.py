"""An adapter's files, in a folder or on the Hugging Face Hub. Reading them needs no torch."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from .....params.errors import InputError, first_line
from .....params.lora import Adapter, AdapterConfig, unusable

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MAX_BYTES = 16 * 2**30
_EMBEDDING = re.compile(r"(.*\.)?embed_tokens(\.base_layer|\.modules_to_save)?\.weight")


@dataclass(frozen=True)
class AdapterFiles:
    """The paths of an adapter's config and weights. Any problem with them raises an InputError that names it."""

    name: str
    config: Path
    weights: Path

    @classmethod
    def find(cls, path: str | os.PathLike[str], revision: str | None = None) -> Self:
        name, place = os.fspath(path), os.path.expanduser(path)  # noqa: PTH111 (A Path would drop a "./".)
        try:
            if (config := _config_file(place, revision)) is None:
                raise InputError(_why_absent(Path(place)))
            candidates = (file_of(place, each, revision) for each in WEIGHTS)
            if (weights := next(filter(None, candidates), None)) is None:
                raise InputError(f"it has no {WEIGHTS[0]}")
        except (OSError, ValueError) as error:
            raise InputError(unusable(name, first_line(error))) from error
        return cls(name, config, weights)

    def version(self) -> tuple[int, ...]:
        """Return a value that changes whenever either file does."""
        stats = (self.config.stat(), self.weights.stat())
        return tuple(part for each in stats for part in (each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns))

    def options(self) -> dict[str, Any]:
        try:
            options = json.loads(self.config.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(unusable(self.name, f"its {CONFIG} cannot be read: {first_line(error)}")) from error
        if not isinstance(options, dict):
            raise InputError(unusable(self.name, f"its {CONFIG} is not a JSON object"))
        return options

    def settings(self) -> AdapterConfig:
        options = self.options()
        try:
            return AdapterConfig.from_peft(options)
        except ValueError as error:
            raise InputError(unusable(self.name, error)) from error

    def vocab_size(self) -> int | None:
        """Return the vocabulary size of the adapter's own embedding, or None. Training may have added tokens."""
        try:
            with safe_open(self.weights, "numpy") as file:
                key = next(filter(_EMBEDDING.fullmatch, file.keys()), None)
                return int(file.get_slice(key).get_shape()[0]) if key else None
        except (SafetensorError, OSError, IndexError):  # Reading its tensors reports what is wrong.
            return None

    def read(self) -> Adapter:
        config = self.settings()
        try:
            if self.weights.stat().st_size > MAX_BYTES:
                raise InputError(f"its weights have more than {MAX_BYTES // 2**30} GiB")
            if (weights := self.weights.read_bytes()).startswith(b"version https://git-lfs"):
                raise InputError(f"its {self.weights.name} is only a Git LFS pointer; run git lfs pull")
            return Adapter.of(self.name, config, weights)
        except (OSError, ValueError) as error:
            raise InputError(unusable(self.name, first_line(error))) from error


def file_of(place: str, name: str, revision: str | None) -> Path | None:
    if Path(place).is_dir():
        return path if (path := Path(place, name)).is_file() else None
    from ..hub import optional_file  # Imported late, since a folder does not need the Hub's library.

    return optional_file(place, name, revision)


def _config_file(place: str, revision: str | None) -> Path | None:
    path = Path(place)
    if path.is_dir():
        return file_of(place, CONFIG, None)
    if path.is_absolute() or place.startswith(".") or len(path.parts) != 2 or path.exists():
        return None
    try:
        return file_of(place, CONFIG, revision)
    except (OSError, ValueError) as error:
        raise InputError(
            f"it is not a folder, and the Hugging Face Hub did not provide it ({first_line(error)})"
        ) from error


def _why_absent(path: Path) -> str:
    if not path.is_dir():
        return f"{path} is a file; name the folder that holds {CONFIG}" if path.exists() else f"{path} is not a folder"
    inner = sorted(path.glob(f"*/{CONFIG}"))  # Trainers save their checkpoints in subfolders.
    return f"{path} has no {CONFIG}" + (f", but {inner[-1].parent} has" if inner else "")
