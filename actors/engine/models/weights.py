"""Reads a checkpoint's tensors by name. Files are memory-mapped, so only the parts that are used are read."""

import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ....kernels.quantized import Quantized
from ....params.config import EngineConfig
from ....params.errors import InputError
from .footprint import module_name
from .formats.format import QuantizedFormat, Shape, Stored
from .hub import optional_file, required_file

_OLDER_NAMES = {
    r"block_sparse_moe\.gate\.": "mlp.gate.",
    r"block_sparse_moe\.(experts\.\d+)\.w1\.": r"mlp.\1.gate_proj.",
    r"block_sparse_moe\.(experts\.\d+)\.w2\.": r"mlp.\1.down_proj.",
    r"block_sparse_moe\.(experts\.\d+)\.w3\.": r"mlp.\1.up_proj.",
    r"block_sparse_moe\.input_linear\.weight": "block_sparse_moe.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "block_sparse_moe.experts.down_proj",
    r"block_sparse_moe\.router\.layer\.": "block_sparse_moe.router.",
}
"""Maps tensor names in published Mixtral and Granite checkpoints to transformers' current names."""

HEAD = "lm_head.weight"
_PACKED_NAMES = {"_packed": "", "_blocks": "", ".qweight": ".weight"}
"""Maps the name suffixes of packed four-bit tensors to those of the dense matrices."""


class Weights(Protocol):
    """A source of tensors. Names other than HEAD start inside the text decoder: `layers.0.mlp.up_proj.weight`."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        """Return the dense tensor `name`, of this shape. With `expert`, return that expert's slice of a stack."""

    def quantized(
        self, name: str, shape: Shape, expert: int | None = None, *, transposed: bool = False
    ) -> Quantized | None:
        """Return the tensor `name` as a quantized [outputs, inputs] matrix, or None if it is stored dense."""


class StoredWeights:
    def __init__(self, config: EngineConfig, embedding: str, layout: QuantizedFormat | None = None) -> None:
        """Open the checkpoint's files. Publishers' prefixes for the decoder vary, so find it by its `embedding`."""
        self._stored, self._format = _open_files(config), layout
        marks = f"{embedding}.weight", "layers.0."  # A file may hold a tied embedding only as the head.
        prefixes = (
            [key[: f".{key}".index(f".{mark}")] for key in self._stored if f".{mark}" in f".{key}"] for mark in marks
        )
        self._prefix = min(next(filter(None, prefixes), [""]), key=len)
        self._keys = {
            _renamed(key.removeprefix(self._prefix)): key for key in self._stored if key.startswith(self._prefix)
        }
        heads = sorted((key for key in self._stored if f".{key}".rpartition(".")[0].endswith(".lm_head")), key=len)
        self._keys |= {key[key.rindex("lm_head.") :]: key for key in reversed(heads)}

    def __contains__(self, name: str) -> bool:
        packed = (name.removesuffix(dense) + end for end, dense in _PACKED_NAMES.items())
        return name in self._keys or any(each in self._keys for each in packed)

    def quantized(
        self, name: str, shape: Shape, expert: int | None = None, *, transposed: bool = False
    ) -> Quantized | None:
        @cache
        def find(name: str) -> Tensor | None:
            tensor = self._stored[self._keys[name]]() if name in self._keys else None
            return tensor if tensor is None or expert is None or not tensor.ndim else tensor[expert]

        return self._format.read(Stored(name, find, transposed), shape) if self._format else None

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        if name not in self:
            raise InputError(f"the files lack the tensor {name if name == HEAD else self._prefix + name}")
        tensor = self._stored[self._keys[name]]() if name in self._keys else None
        if tensor is None or (tensor.itemsize == 1 and tensor.dtype != torch.bool):
            cause = "in a way that is not implemented" if self._format else "but config.json has no quantization_config"
            raise InputError(f"{name if name == HEAD else self._prefix + name} is quantized, {cause}")
        if expert is not None:
            tensor = tensor[expert]
            if tensor.shape != shape and tensor.shape[::-1] == shape:  # As Qwen3-VL's experts were published.
                tensor = tensor.T
        if tensor.shape != shape:
            raise InputError(
                f"{self._keys[name]} has the shape {list(tensor.shape)}, and the config implies {list(shape)}"
            )
        return tensor


class TowerWeights(StoredWeights):
    """A vision tower's tensors by transformers' names, ignoring the wrapper modules in which publishers differ."""

    def __init__(self, config: EngineConfig, layout: QuantizedFormat | None = None) -> None:
        self._stored, self._prefix, self._format = _open_files(config), "", layout
        self._keys = {_unwrapped(key): key for key in self._stored}

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        """Return a dense tensor. A quantized matrix is dequantized, since the tower runs transformers' layers."""
        name, is_matrix = _unwrapped(name), len(shape) == 2 and name.endswith(".weight")
        quantized = self.quantized(name, (shape[0], shape[1])) if is_matrix else None
        return quantized.dequantize() if quantized else super().read(name, shape)


class RandomWeights:
    """Random weights for `load_format="dummy"`. Each is seeded by its name, so all ranks and replicas agree."""

    def __init__(self, deviation: float, device: torch.device, layout: QuantizedFormat | None = None) -> None:
        self._deviation, self._device, self._format = deviation, device, layout

    def __contains__(self, name: str) -> bool:
        return name != HEAD

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        values = torch.empty(shape, device=self._device)
        if values.is_meta:
            return values
        is_factor = len(shape) == 1 and name.endswith((".weight", "scale", "scalar"))
        return values.normal_(float(is_factor), self._deviation, generator=self._generator(name, expert))

    def quantized(
        self, name: str, shape: Shape, expert: int | None = None, *, transposed: bool = False
    ) -> Quantized | None:
        scheme = self._format.expected(module_name(name, expert)) if self._format else None
        if scheme is None:
            return None
        matrix = Quantized.random(scheme, shape, self._deviation, self._generator(name, expert))
        if scheme.kind == "fp8" and scheme.group:  # Checkpoints scale square blocks, which take another GPU kernel.
            rows = torch.arange(shape[0], device=self._device)
            return replace(matrix, scales=matrix.scales[rows - rows % scheme.group])
        return matrix

    def _generator(self, name: str, expert: int | None) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode(), expert or 0))


def _open_files(config: EngineConfig) -> dict[str, Callable[[], Tensor]]:
    """Open the weight files, and return a function that reads each tensor, by name.

    Formats are tried in transformers' order, so both ignore the same stale file beside a newer one.
    """
    names = ["model.safetensors", "model.safetensors.index.json"]
    if config.load_format != "safetensors":
        names += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
    for name in names:
        if path := optional_file(config.model, name, config.revision, config.download_dir):
            shards = (
                sorted(set(json.loads(path.read_bytes())["weight_map"].values())) if path.suffix == ".json" else [name]
            )
            paths = [required_file(config.model, shard, config.revision, config.download_dir) for shard in shards]
            return {key: read for path in paths for key, read in _open_file(str(path)).items()}
    raise InputError(f"it has no {' and no '.join(names[::2])}")


def _open_file(path: str) -> dict[str, Callable[[], Tensor]]:
    try:
        if path.endswith(".safetensors"):
            file = safe_open(path, "pt")
            return {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118 (It is no mapping.)
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: tensor.detach for key, tensor in tensors.items()}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _unwrapped(name: str) -> str:
    parts = name.replace("mlp_AR.", "projector.").split(".")  # As PaddleOCR-VL was published.
    return ".".join(part for part in parts if part not in ("model", "vision_model"))


def _renamed(name: str) -> str:
    for older, newer in _OLDER_NAMES.items():
        name = re.sub(older, newer, name)
    return name
