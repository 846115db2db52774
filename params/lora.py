"""LoRA adapters: the public `LoRARequest`, PEFT's settings, and the serialized form that workers receive."""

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
    # These record where the adapter came from, or affect only training.
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    # The tensors themselves show what these selected.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "modules_to_save", "bias"),
}
_PROVENANCE = re.compile(r"unsloth_.*|_.*|.*_version")
"""The keys that trainers add to record themselves, and that PEFT ignores."""
_IMPLEMENTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # Others change the base weights.
}
_LENGTH_BYTES = 8


class LoRARequest(msgspec.Struct, frozen=True):
    """Selects the LoRA adapter that answers a prompt. Adapters are identified by content, not by name or id.

    Raises:
        InputError: `lora_int_id` is not positive, or `lora_path` is empty or a URI.

    Example:
        >>> llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", enable_lora=True)
        >>> llm.generate("It will not start.", lora_request=LoRARequest("tickets", 1, "adapters/tickets"))
    """

    lora_name: str
    """A name for the adapter."""
    lora_int_id: int
    """A positive integer, which vLLM requires. It need not be unique."""
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or a name on the Hugging Face Hub."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Accepted for vLLM scripts. It has no effect, since changed files are always read again."""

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
    """The settings in adapter_config.json that decide how an adapter's tensors apply. The defaults are PEFT's."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []

    @classmethod
    def from_peft(cls, options: dict[str, Any]) -> Self:
        """Parse adapter_config.json. Raise InputError for any option that is set but not implemented or unknown."""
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
        """Return the name that rank and alpha patterns match: the parameter's if one was targeted, else the module's.

        Experts have two parameters. If both are adapted, PEFT saves the first one's update under `base_layer`.
        """
        owner = module.removesuffix(".base_layer")
        stacks = ["down_proj"] * (owner == module) + ["gate_up_proj", "up_proj"]
        names = (f"{owner}.{name}" for name in (stacks if owner.endswith("experts") else ["weight"]))
        endings = tuple(f".{target}" for target in self.target_parameters)
        return next((name for name in names if f".{name}".endswith(endings)), module)


class Adapter(msgspec.Struct, frozen=True, array_like=True):
    """A LoRA adapter's settings and weights as bytes, so that a worker needs no access to its files."""

    name: str
    """The adapter's name in error messages."""
    key: str
    """The hash of the settings and weights. Output folders record it, so its computation must not change."""
    data: Any = None
    """The serialized adapter, or between processes a reference to it in Ray's object store."""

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
    """Return whether a regex from `rank_pattern` or `alpha_pattern` matches a module's name, by PEFT's rule."""
    return re.match(rf"(.*\.)?({pattern})$", module) is not None
