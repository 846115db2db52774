"""An RMS norm over values that are split across tensor-parallel ranks."""

import torch
from torch import Tensor

from .....kernels.specs import Norm
from ..step import Step
from ..tensor_parallel import TensorParallel


class SplitNorm:
    """One rank's share of an RMS norm. `whole` covers all ranks' values in `groups` groups; `own` is this rank's."""

    def __init__(self, whole: Norm, groups: int, own: range, ranks: TensorParallel) -> None:
        self._groups, self._ranks = groups, ranks
        self._norm = Norm(whole.scale[own.start : own.stop].clone(), whole.epsilon, len(ranks.share(groups)))

    def __call__(self, step: Step, inputs: Tensor, out: Tensor) -> None:
        sharers = self._ranks.size // self._groups
        if sharers <= 1:
            step.kernels.rms_norm(inputs, self._norm, out)
            return
        group = self._ranks.share(self._groups).start
        squares = torch.zeros(len(inputs), self._groups, device=inputs.device)
        squares[:, group] = inputs.float().square().mean(1)
        self._ranks.sum(squares)
        out.copy_(inputs * torch.rsqrt(squares[:, group, None] / sharers + self._norm.epsilon) * self._norm.scale)
