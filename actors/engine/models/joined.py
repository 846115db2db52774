"""Fuses projections of the same input into one matrix product, unless they are quantized differently."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from ....kernels.reference import Kernels
from ....kernels.specs import Activation, Weight
from .matrix import Matrix
from .step import Step


@dataclass(slots=True, kw_only=True)
class Joined(Weight):
    """Projections that run as separate products, with their results concatenated.

    With an activation there are two, and the first gates the second.
    """

    parts: list[Weight]

    def multiply(self, step: Step, inputs: Tensor, out: Tensor) -> None:
        results = [step.result(f"joined {index}", part.outputs) for index, part in enumerate(self.parts)]
        for part, result in zip(self.parts, results, strict=True):
            step.kernels.linear(inputs, part, result)
        if self.activation:
            step.kernels.gate(results[1], results[0], self.activation.function, out)
            return
        for result, columns in zip(results, out.split([part.outputs for part in self.parts], dim=1), strict=True):
            columns.copy_(result)


def pack_joined(parts: Sequence[Matrix], kernels: Kernels, activation: Activation | None = None) -> Weight:
    """Pack projections of the same input into one weight with all their output rows, for `multiply`."""
    runs = [Matrix.stack(list(run)) for _, run in groupby(parts, lambda part: part.scheme)]
    if len(runs) == 1:
        return runs[0].pack(kernels, activation)
    packed = [run.pack(kernels) for run in runs]
    outputs = len(runs[0]) if activation else sum(map(len, runs))
    return Joined(packed[0].matrix, None, outputs, activation, parts=packed)


def multiply(step: Step, inputs: Tensor, weight: Weight, out: Tensor) -> None:
    if isinstance(weight, Joined):
        weight.multiply(step, inputs, out)
    else:
        step.kernels.linear(inputs, weight, out)
