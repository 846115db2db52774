"""A model is a list of branches, each of which reads the residual stream and adds to it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from .....kernels.specs import Activation, Attention, Norm, Recurrence, Routing, Weight
from ..cache import LayerCache
from ..source import LayerSource
from ..step import Step
from ..tensor_parallel import TensorParallel

Spec = Activation | Attention | Recurrence | Routing


class Layer(ABC):
    """The base class of fused layers: attention, a recurrence or a feed-forward layer."""

    is_split = True
    """Whether the layer is split across ranks, so that their results must be summed."""
    cache: LayerCache | None = None
    writes_cache = False
    specs: tuple[Spec, ...] = ()
    """The operations that the layer needs from the kernels, for the kernels' self-check."""

    @abstractmethod
    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        """Run the layer on `inputs`, and write the result to `out`, or with `add` add it to `out`."""


def project(step: Step, inputs: Tensor, weight: Weight, out: Tensor, add: bool) -> None:
    (step.kernels.add_linear if add else step.kernels.linear)(inputs, weight, out)


@dataclass(slots=True)
class Branch:
    """A residual branch: hidden = (hidden + norm_after(layer(norm_before(hidden)))) * scale."""

    norm_before: Norm | None
    layer: Layer
    norm_after: Norm | None
    ranks: TensorParallel
    scale: float = 1
    """Multiplies the residual stream after the addition. It applies only if there is a `norm_after`."""

    @classmethod
    def of(cls, source: LayerSource, before: str | None, layer: Layer, after: str | None = None) -> "Branch":
        return cls(source.norm(before) if before else None, layer, source.norm(after) if after else None, source.ranks)

    def __call__(self, step: Step) -> None:
        hidden = step.carried["hidden"]
        if self.norm_after is not None:
            step.kernels.add_rms_norm(self.result(step, "branch"), self.norm_after, hidden, self.scale)
        elif self.ranks.size > 1:
            hidden += self.result(step, "branch")
        else:
            self.layer(step, self._inputs(step, hidden), hidden, add=True)

    def result(self, step: Step, name: str) -> Tensor:
        """Run the layer, and return its result, summed over the ranks, in the buffer called `name`."""
        hidden = step.carried["hidden"]
        out = step.result(name, hidden.shape[1])
        self.layer(step, self._inputs(step, hidden), out, add=False)
        if self.layer.is_split:
            self.ranks.sum(out)
        return out

    def _inputs(self, step: Step, hidden: Tensor) -> Tensor:
        normed = step.operand("normed", hidden.shape[1])
        if self.norm_before is None:
            step.kernels.convert(hidden, normed)
        else:
            step.kernels.rms_norm(hidden, self.norm_before, normed)
        return normed
