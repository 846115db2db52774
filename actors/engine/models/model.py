"""The interface through which the engine runs a model."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from ....kernels.batch import Masks, StateBatch
from ....kernels.reference import Kernels
from .cache import LayerCache
from .lora.slots import AdapterSlots
from .step import ModelInput, Step, Workspace


class Model(ABC):
    """A loaded model. Its forward pass is split into `forward` and `logits`, since only the latter needs masks."""

    recordable = False
    """Whether a forward pass can be recorded as a CUDA graph."""
    caches: list[LayerCache]
    specs: list[Any]
    """The operations that the layers need from the kernels, for the kernels' self-check."""
    adapters: AdapterSlots | None = None

    def __init__(self, kernels: Kernels, max_tokens: int) -> None:
        self.kernels = kernels
        self.workspace = Workspace(kernels, max_tokens)

    def prepare(self, inputs: ModelInput) -> Step:
        kernels = self.kernels
        plans = {
            kind: kernels.plan_states(batch) if isinstance(batch, StateBatch) else kernels.plan(batch)
            for kind, batch in inputs.batches.items()
        }
        tokens, positions, logit_rows = map(kernels.upload, (inputs.tokens, inputs.positions, inputs.logit_rows))
        return Step(kernels, self.workspace, tokens, positions, logit_rows, plans, inputs)

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """Fill the caches, and return what `logits` needs for the step's logit rows."""

    @abstractmethod
    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        """Return float32 logits, [rows, vocabulary], with -inf where masked. The next step may overwrite them."""
