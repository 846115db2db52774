"""Recurrent layers (Mamba, DeltaNet, short convolution), which keep one state per sequence and no KV cache."""

import itertools

import torch
from torch import Tensor

from .....kernels.specs import Convolution, DeltaNet, Mamba, Recurrence, ShortConvolution
from .....params.errors import InputError
from ..cache import LayerCache
from ..joined import multiply, pack_joined
from ..matrix import Matrix
from ..source import LayerSource
from ..step import Step
from .norms import SplitNorm
from .residual import Layer, project


class Recurrent(Layer):
    cache: LayerCache
    writes_cache = True

    def __init__(
        self, source: LayerSource, spec: Recurrence, inputs: list[Matrix], own: range, norm: SplitNorm | None = None
    ) -> None:
        """Pack the layer's projections. `own` is this rank's range of the recurrence's outputs."""
        if (activation := getattr(source.module, "activation", "silu")) not in ("silu", "swish"):
            raise InputError(f"a recurrent layer with the activation {activation} is not supported")
        self._spec, self._norm, self._width = spec, norm, len(own)
        self._input = pack_joined(inputs, source.kernels)
        self._output = source.matrix("out_proj").columns(own).pack(source.kernels)
        self.cache = LayerCache.of_recurrence(spec, source.kernels)
        self.specs = (spec,)

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        projected, mixed = step.result("projected", self._input.outputs), step.operand("mixed", self._width)
        multiply(step, inputs, self._input, projected)
        unnormed = step.result("unnormed", self._width) if self._norm else mixed
        step.kernels.recur(projected, self._spec, self.cache.blocks, step.plans[self.cache.kind], unnormed)
        if self._norm:
            self._norm(step, unnormed, mixed)
        project(step, mixed, self._output, out, add)


def short_convolution(source: LayerSource) -> Recurrent:
    width = source.config.hidden_size
    own = source.ranks.share_of_values(width)
    spec = ShortConvolution(_convolution(source["conv"], torch.tensor(own)))
    return Recurrent(source, spec, [source.matrix("in_proj").rows(torch.cat(_sections(*[(width, own)] * 3)))], own)


def delta_net(source: LayerSource) -> Recurrent:
    module, share = source.module, source.ranks.share
    key_heads, heads, key_size, size = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
    keys, values = (key_heads * key_size, share(key_heads, key_size)), (heads * size, share(heads, size))
    convolved = torch.cat(_sections(keys, keys, values))
    if source.find("in_proj_qkvz"):  # Qwen3-Next stores all the rows of one key head together.
        group = heads // key_heads
        first, second = source.matrix("in_proj_qkvz"), source.matrix("in_proj_ba")
        parts = [
            *_by_part(first, key_heads, [key_size] * 2 + [group * size] * 2),
            *_by_part(second, key_heads, [group] * 2),
        ]
    else:
        parts = [source.matrix(f"in_proj_{part}") for part in ("qkv", "z", "b", "a")]
    spec = DeltaNet(
        _convolution(source["conv1d"], convolved),
        *(len(share(key_heads)), len(share(heads)), key_size, size),
        decay=-_of_own_heads(source, "A_log").exp(),
        step_bias=_of_own_heads(source, "dt_bias"),
        norm=source.norm("norm", offset=0),
    )
    *qkv, z, b, a = parts
    inputs = [Matrix.stack(qkv).rows(convolved), z.rows(values[1]), b.rows(share(heads)), a.rows(share(heads))]
    return Recurrent(source, spec, inputs, values[1])


def mamba(source: LayerSource) -> Recurrent:
    module, share = source.module, source.ranks.share
    groups, heads, state_size, size = module.n_groups, module.num_heads, module.ssm_state_size, module.head_dim
    values, keys = (heads * size, share(heads, size)), (groups * state_size, share(groups, state_size))
    gates, *convolved, steps = _sections(values, values, keys, keys, (heads, share(heads)))
    lowest, highest = module.time_step_limit
    spec = Mamba(
        _convolution(source["conv1d"], torch.cat(convolved) - heads * size),
        *(len(share(groups)), len(share(heads)), state_size, size),
        decay=-_of_own_heads(source, "A_log").exp(),
        step_bias=_of_own_heads(source, "dt_bias"),
        step_limits=(float(lowest), float(highest)),
        skip=_of_own_heads(source, "D"),
    )
    norm = SplitNorm(source.norm("norm"), groups, values[1], source.ranks)
    return Recurrent(
        source, spec, [source.matrix("in_proj").rows(torch.cat([*convolved, gates, steps]))], values[1], norm
    )


def _sections(*sections: tuple[int, range]) -> list[Tensor]:
    """Return this rank's row indices in consecutive sections, each given as (length, this rank's range in it)."""
    starts = itertools.accumulate((length for length, _ in sections), initial=0)
    return [start + torch.tensor(own) for start, (_, own) in zip(starts, sections, strict=False)]


def _by_part(matrix: Matrix, heads: int, widths: list[int]) -> list[Matrix]:
    return [matrix.rows(rows.flatten()) for rows in torch.arange(len(matrix)).view(heads, -1).split(widths, dim=1)]


def _of_own_heads(source: LayerSource, name: str) -> Tensor:
    values = source.floats(name)
    own = source.ranks.share(len(values))
    return values[own.start : own.stop].clone()


def _convolution(source: LayerSource, channels: Tensor) -> Convolution:
    weight = source.floats("weight")[channels, 0].T.contiguous()
    return Convolution(weight, source.floats("bias")[channels] if source.find("bias") else torch.zeros_like(weight[0]))
