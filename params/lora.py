"""A LoRA adapter: how a caller names it, its settings, and the form in which it travels."""

import hashlib
import json
import math
import os
import re
import reprlib
from typing import Any, Self

import msgspec

from . import checks
from .errors import InputError

NOT_ENABLED = "an adapter needs an engine that was started with enable_lora=True"
MAX_RANK = 1024

_WITHOUT_EFFECT = {
    # They say where it came from, or steer only the training.
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    # The tensors show what these have chosen.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "modules_to_save", "bias"),
}
_PROVENANCE = re.compile(r"unsloth_.*|_.*|.*_version")
"""The keys that trainers add to record themselves, and that PEFT ignores."""
_IMPLEMENTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # The others change the base's weights.
}
_LENGTH_BYTES = 8


class LoRARequest(msgspec.Struct, frozen=True):
    """Names the adapter that answers a prompt. An adapter is known by its content, and not by its name or id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or a name on the Hugging Face Hub."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """It changes nothing, since files that were rewritten are always read again."""

    def __post_init__(self) -> None:
        checks.integer("lora_int_id", self.lora_int_id, 1)
        adapter_path("lora_path", self.lora_path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


class AdapterConfig(msgspec.Struct, omit_defaults=True):
    """What adapter_config.json says of the meaning of the tensors. The defaults are PEFT's."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []

    @classmethod
    def from_peft(cls, options: dict[str, Any]) -> Self:
        """Any other option that is set is refused, also one that PEFT has yet to invent."""
        for name, value in options.items():
            if name in _IMPLEMENTED_VALUES:
                is_known = value in _IMPLEMENTED_VALUES[name]
            else:
                is_known = name in _WITHOUT_EFFECT or name in cls.__struct_fields__ or not value
            if not (is_known or _PROVENANCE.fullmatch(name)):
                raise InputError(f"its option {name}={reprlib.repr(value)} is not implemented")
        own = {name: options[name] for name in cls.__struct_fields__ if options.get(name) is not None}
        try:
            config = msgspec.convert(own, cls)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _matches(pattern, "")
        except (msgspec.ValidationError, re.error) as error:
            raise InputError(f"its adapter_config.json is not valid: {error}") from None
        for rank in (config.r, *config.rank_pattern.values()):
            checks.integer("its rank", rank, 1, MAX_RANK)
        for alpha in (config.lora_alpha, *config.alpha_pattern.values()):
            checks.number("its lora_alpha", alpha, -math.inf)
        config.target_parameters.sort()  # PEFT saves a set, in any order.
        return config

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank_of(self, module: str) -> int:
        target = self._target(module)
        return next((rank for pattern, rank in self.rank_pattern.items() if _matches(pattern, target)), self.r)

    def scale_of(self, module: str) -> float:
        target, rank = self._target(module), self.rank_of(module)
        alphas = (alpha for pattern, alpha in self.alpha_pattern.items() if _matches(pattern, target))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def _target(self, module: str) -> str:
        """The name that the patterns see, which is the parameter's if that was the target.

        Experts have two. PEFT saves the update of the first under their `base_layer`, if it adapts both.
        """
        owner = module.removesuffix(".base_layer")
        stacks = ["down_proj"] * (owner == module) + ["gate_up_proj", "up_proj"]
        names = (f"{owner}.{name}" for name in (stacks if owner.endswith("experts") else ["weight"]))
        endings = tuple(f".{target}" for target in self.target_parameters)
        return next((name for name in names if f".{name}".endswith(endings)), module)


class Adapter(msgspec.Struct, frozen=True, array_like=True):
    """An adapter by value, so that a worker needs no path to it."""

    name: str
    """For messages."""
    key: str
    """The digest of its settings and weights. Output folders record it, so the way it is taken must not change."""
    data: Any = None
    """Its bytes, or between processes a reference to them in Ray's object store."""

    @classmethod
    def of(cls, name: str, config: AdapterConfig, weights: bytes) -> Self:
        settings = json.dumps(msgspec.to_builtins(config)).encode()
        data = b"".join([len(settings).to_bytes(_LENGTH_BYTES, "little"), settings, weights])
        return cls(name, hashlib.sha256(data).hexdigest()[:32], data)

    def unpack(self) -> tuple[AdapterConfig, bytes]:
        data = memoryview(self.data)
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        return msgspec.json.decode(data[_LENGTH_BYTES:end], type=AdapterConfig), bytes(data[end:])


def adapter_path(field: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        checks.refuse(field, "a folder or a name on the Hugging Face Hub", value)
    if "://" in path:  # It may hold secrets, so it is not shown.
        raise InputError(f"{field} must be a folder or a name on the Hugging Face Hub, and not a URI")
    return path


def unusable(name: str, cause: object) -> str:
    return f"the adapter {name} is unusable: {cause}"


def _matches(pattern: str, module: str) -> bool:
    """PEFT's own rule. The pattern is a regex."""
    return re.match(rf"(.*\.)?({pattern})$", module) is not None
