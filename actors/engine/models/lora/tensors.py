"""An adapter's tensors as PEFT saves them, by the names of the modules that they change."""

import io
import pickle
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from .....params.errors import InputError, first_line
from .....params.lora import Adapter, AdapterConfig
from ..step import Factors

_WRAPPERS = re.compile(r"^base_model\.model\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_AROUND_DECODER = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.default)?(\.weight)?"
)
_STORED_AS = re.compile(r"\b(base_layer|modules_to_save(\.default)?)\.")


@dataclass(frozen=True)
class Update:
    """A LoRA update of one module, whose weight becomes weight + scale * b @ a."""

    a: Tensor
    b: Tensor
    rank: int
    """The LoRA rank. For a stack of experts, it is the rank of each expert's update."""
    scale: float
    magnitude: Tensor | None
    """With DoRA, the norm to which each output's weights are then rescaled."""
    transposed: bool
    """Whether the weight is [inputs, outputs], as an embedding is."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]

    def merged(self, weight: Tensor) -> Tensor:
        """Return `weight` with the update applied, in float32 so that it is rounded only once."""
        matrix = (weight.T if self.transposed else weight.flatten(1)).float()
        self.require_shape("update of a weight", *matrix.shape)
        matrix = torch.addmm(matrix, self.b.to(matrix), self.a.to(matrix), alpha=self.scale)
        if self.magnitude is not None:
            matrix *= (self.magnitude.to(matrix).flatten() / matrix.norm(dim=1))[:, None]
        return matrix.T if self.transposed else matrix.view(weight.shape)

    def require_shape(self, name: str, outputs: int, inputs: int) -> None:
        if (own := list(self.shape)) != [outputs, inputs]:
            raise InputError(
                f"it was made for another model: its {name} is {own}, and this one's is {[outputs, inputs]}"
            )

    def factors(self, dtype: torch.dtype) -> Factors:
        factors = Factors(self.a.to(dtype), (self.b.float() * self.scale).to(dtype))
        if not all(factor.isfinite().all() for factor in factors):
            raise InputError(f"its values are too large for {str(dtype).removeprefix('torch.')}")
        return factors


@dataclass(frozen=True)
class AdapterTensors:
    updates: dict[str, Update]
    whole: dict[str, Tensor]
    """Full tensors that replace the base model's, such as `modules_to_save` and biases."""

    @classmethod
    def read(cls, adapter: Adapter) -> "AdapterTensors":
        config, data = adapter.unpack()
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        whole = {}
        for key, tensor in _tensors(data).items():
            name = _WRAPPERS.sub("", key)
            if not tensor.is_floating_point() or not tensor.float().isfinite().all():
                raise InputError(f"its tensor {name} has values that are not finite floating-point numbers")
            if match := _PART.fullmatch(name):
                modules[match["module"]][match["part"]] = tensor
            else:
                whole[short_name(_STORED_AS.sub("", name))] = tensor
        if not modules:
            raise InputError("it has no lora_A and lora_B tensors")
        updates = {short_name(module): _update(module, parts, config) for module, parts in modules.items()}
        # B starts as zeros, and stays so where the training never reached it, such as in a vision tower.
        return cls({name: each for name, each in updates.items() if each.magnitude is not None or each.b.any()}, whole)


def short_name(name: str) -> str:
    """Strip the wrappers around the text decoder from a name. They depend on the class used in training."""
    return _AROUND_DECODER.sub("", name)


def _tensors(data: bytes) -> Mapping[str, Tensor]:
    try:
        if not data.startswith(b"PK\3\4"):  # torch.save writes a zip file.
            return safetensors.torch.load(data)
        tensors = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        return {key: tensor.detach() for key, tensor in tensors.items()}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError) as error:
        raise InputError(f"its weights are damaged: {first_line(error)}") from error


def _update(module: str, parts: dict[str, Tensor], config: AdapterConfig) -> Update:
    is_embedding = "embedding_A" in parts or "embedding_B" in parts
    names = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
    if missing := [name for name in (*names, *["magnitude_vector"] * config.use_dora) if name not in parts]:
        raise InputError(f"it lacks the tensor {module}.lora_{missing[0]}")
    (a, b), rank = (parts[name] for name in names), config.rank_of(module)
    fits = a.ndim >= 2 and b.ndim >= 2 and len(a) == b.shape[1] and not len(a) % rank
    if not fits or (len(a) != rank and not module.removesuffix(".base_layer").endswith("experts")):
        raise InputError(f"its config gives {module} the rank {rank}, but A is {list(a.shape)} and B {list(b.shape)}")
    magnitude = parts["magnitude_vector"] if config.use_dora else None
    if magnitude is not None and magnitude.numel() != len(b):
        raise InputError(f"its {module} has {len(b)} outputs, but {magnitude.numel()} magnitudes")
    return Update(a.flatten(1), b.flatten(1), rank, config.scale_of(module), magnitude, is_embedding)
