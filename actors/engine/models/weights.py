"""A model's tensors one at a time, of which only the wanted rows or columns are read."""

import json
import re
import zlib
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from ....params.config import EngineConfig

_MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        """Something that gives a tensor when it is sliced."""


class StoredWeights:
    def __init__(self, paths: list[str]) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
            for key in file.keys():  # noqa: SIM118 (It is no mapping.)
                name = re.sub(r"\w+", lambda word: _MIXTRAL_NAMES.get(word[0], word[0]), key)
                self._places[name] = file, key

    @classmethod
    def find(cls, config: EngineConfig) -> Self | None:
        """None if the model has no safetensors."""

        def fetch(name: str, required: bool) -> Any:
            options = {"revision": config.revision, "_raise_exceptions_for_missing_entries": required}
            return cached_file(config.model, name, **options)

        if index := fetch(SAFE_WEIGHTS_INDEX_NAME, required=False):
            names = set(json.loads(Path(index).read_text())["weight_map"].values())
            return cls([fetch(name, required=True) for name in sorted(names)])
        single = fetch(SAFE_WEIGHTS_NAME, required=False)
        return cls([single]) if single else None

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self:
            raise ValueError(f"they lack the tensor {name}")
        file, key = self._places[name]
        stored = file.get_slice(key)
        if tuple(stored.get_shape()) != shape:
            raise ValueError(f"{key} has the shape {stored.get_shape()}, and the config implies {list(shape)}")
        return stored


class RandomWeights:
    """Each tensor is seeded by its name, so that all ranks and replicas hold parts of the same model."""

    def __init__(self, deviation: float, device: torch.device) -> None:
        self._deviation, self._generator = deviation, torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False

    def open(self, name: str, shape: tuple[int, ...]) -> Any:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return torch.empty(shape, device=self._generator.device).normal_(
            mean, self._deviation, generator=self._generator
        )
