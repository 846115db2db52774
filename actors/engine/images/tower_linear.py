"""Runs a vision tower's linear layers on rayform's CPU kernels, with weights that are packed once."""

from torch import Tensor, nn

from ....kernels.reference import Kernels


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._kernels, self._packed = kernels, kernels.pack(layer.weight, layer.bias)
        self.weight = layer.weight.new_empty(0)
        """An empty tensor, from which vision towers read the dtype and the device for their inputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.to(self._kernels.dtype).reshape(-1, inputs.shape[-1]).contiguous()
        out = rows.new_empty(len(rows), self._packed.outputs)
        self._kernels.linear(rows, self._packed, out)
        return out.view(*inputs.shape[:-1], -1)


def pack_linear_layers(module: nn.Module, kernels: Kernels) -> None:
    for name in [name for name, _ in module.named_children()]:  # Each layer is freed before the next is packed.
        child = getattr(module, name)
        if type(child) is nn.Linear and child.in_features % 2 == 0:
            setattr(module, name, PackedLinear(child, kernels))
        else:
            pack_linear_layers(child, kernels)
