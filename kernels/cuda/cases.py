"""The cases of the self-check. Each case runs some operations on one backend, and returns all that they wrote."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..batch import BLOCK_SIZE, NO_BLOCK, NO_STATE, SAMPLING_ROW, Batch, StateBatch, mask_words
from ..reference import Kernels, Plan, choose_experts
from ..specs import (
    Activation,
    Attention,
    Convolution,
    DeltaNet,
    Experts,
    LayerNorm,
    Mamba,
    Norm,
    Recurrence,
    Rotary,
    Routing,
    ShortConvolution,
)
from .backend import CudaKernels
from .plan import fixed_size

_INNER_SIZE = 192
_LONGEST_REACH = 8192
"""The longest attention window or chunk that a test sequence exceeds. A longer one would take gigabytes of cache."""

# (tokens in the cache, new tokens): prompts, a decode that is split into parts, forced tokens, and a shared prefix.
_CHUNKS = [(0, 18), (100, 37), (600, 1), (0, 1), (61, 6), *((130 + 9 * index, 1 + index % 2) for index in range(9))]
_SHARERS, _SHARED_BLOCKS = 9, 2
# A prompt that wraps the kernel's pipeline of loads, and has more blocks than it looks up at once. Then two decodes.
_LONG_CHUNKS = [(2100, 150), (600, 1), (61, 2)]
# (source, each token's target): a prompt with snapshots, steps in place, a fork, and padding.
_RUNS = [
    (NO_STATE, [0, *[NO_STATE] * 8, 1, NO_STATE, 2]),
    (3, [3]),
    (4, [5, 4]),
    (6, [*[NO_STATE] * 9, 6]),
    (7, [8]),
    (7, [NO_STATE, 9]),
    (NO_STATE, [NO_STATE] * 2),
]
# (top_k, temperature, top_p, min_p)
_DRAWS = [(0, 0, 1, 0), (0, 1, 1, 0), (20, 0.7, 0.9, 0), (0, 1.3, 0.5, 0), (200, 2, 1, 0.05)]


@dataclass
class Trial:
    """A backend to run a self-check case on, and the source of the case's random inputs.

    Every trial draws the same inputs, rounded to the dtype under test.
    """

    kernels: Kernels
    rounding: torch.dtype

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._generator = torch.Generator(self.kernels.device).manual_seed(0)

    def floats(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.kernels.device) * scale

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        return self.floats(*shape, scale=scale).to(self.rounding).to(self.kernels.dtype)

    def matrix(self, *shape: int) -> Tensor:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def norm(self, size: int, groups: int = 1) -> Norm:
        return Norm(1 + self.floats(size, scale=0.2), 1e-6, groups)

    def unwritten(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=self.kernels.dtype, device=self.kernels.device)


Case = Callable[[Trial], list[Tensor]]


def norms(trial: Trial, size: int) -> list[Tensor]:
    kernels, inputs = trial.kernels, trial.normal(3, size, scale=3)
    plain, added, wider = trial.unwritten(3, size), trial.normal(3, size), trial.normal(3, 3 * size)
    kernels.rms_norm(inputs, trial.norm(size), plain)
    kernels.add_rms_norm(inputs, trial.norm(size), added, 0.7)
    kernels.rms_norm(wider[:, size:], trial.norm(2 * size, groups=2), wider[:, size:])
    return [plain, added, wider]


def rows(trial: Trial, size: int) -> list[Tensor]:
    kernels, inputs, wider = trial.kernels, trial.normal(3, size), trial.normal(3, 2 * size)
    taken, converted, gated = trial.unwritten(3, size), trial.unwritten(3, size), trial.unwritten(3, size)
    kernels.take_rows(inputs, kernels.upload(np.array([2, 0, 2])), taken, 1.5)
    kernels.convert(trial.floats(3, size), converted)
    kernels.gate(inputs, trial.normal(3, 1), "sigmoid", gated)
    kernels.gate(wider[:, :size], wider[:, size:], "sigmoid", wider[:, :size])
    return [taken, converted, gated, wider]


def products(trial: Trial, size: int) -> list[Tensor]:
    kernels, inputs, matrix = trial.kernels, trial.normal(5, size), trial.matrix(_INNER_SIZE, size)
    results = [trial.unwritten(5, 3 * 32)]
    kernels.head_linear(trial.normal(5, 3 * 48), kernels.pack_heads(trial.matrix(3, 32, 48)), results[0])
    for bias in (None, trial.normal(_INNER_SIZE)):
        plain, added = trial.unwritten(5, _INNER_SIZE), trial.normal(5, _INNER_SIZE)
        kernels.linear(inputs, kernels.pack(matrix, bias), plain)
        kernels.add_linear(inputs, kernels.pack(matrix, bias), added)
        results += [plain, added]
    return results


def activations(trial: Trial, size: int, activation: Activation) -> list[Tensor]:
    kernels, out = trial.kernels, trial.unwritten(3, _INNER_SIZE)
    weight = kernels.pack(trial.matrix(_INNER_SIZE * (1 + activation.gated), size), None, activation)
    kernels.linear(trial.normal(3, size, scale=4), weight, out)  # Large enough to be clamped.
    return [out]


def routes(trial: Trial, size: int, routing: Routing) -> list[Tensor]:
    kernels, count = trial.kernels, len(routing.scales)
    bias = None if routing.bias is None else trial.floats(count, scale=0.1)
    routing = replace(routing, scales=trial.floats(count).exp(), bias=bias)
    inputs, matrix, router_bias = trial.normal(12, size), trial.matrix(count, size), trial.normal(count)
    chosen, shares = kernels.route(
        inputs, kernels.pack_router(matrix.float() if bias is not None else matrix, router_bias), routing
    )

    # Rounding may turn a near tie either way, so a token counts only if a nudge leaves its choice alone.
    scores, nudges = inputs.float() @ matrix.float().T + router_bias.float(), trial.floats(12, count, scale=0.003)
    one, other = (choose_experts(scores + sign * nudges, routing)[0].sort().values for sign in (1, -1))
    is_firm, (chosen, order) = (one == other).all(1, keepdim=True), chosen.sort()
    return [chosen * is_firm, shares.gather(1, order) * is_firm]


def experts(
    trial: Trial, size: int, activation: Activation, per_token: int, loads: tuple[int, ...] = (1, 33)
) -> list[Tensor]:
    """Run a mixture-of-experts layer once for each of `loads`, a number of tokens per expert.

    Some chosen experts belong to other ranks. There are few experts, since the reference holds them in float32 beside
    the model.
    """
    kernels, count, results = trial.kernels, per_token + 1, []
    outputs = _INNER_SIZE * (1 + activation.gated)
    matrices = trial.matrix(count, outputs, size), trial.matrix(count, size, _INNER_SIZE)
    for load in loads:
        tokens, is_special = load * count // per_token + 2, load == 1
        biases = (trial.normal(count, outputs), trial.normal(count, size)) if is_special else (None, None)
        up, down = map(kernels.pack_experts, matrices, biases, (activation, None))
        chosen = kernels.upload(trial.rng.random((tokens, count + 3)).argsort()[:, :per_token].copy())
        inputs, out = trial.normal(tokens, size, scale=2), trial.normal(tokens, size)
        shares = trial.floats(tokens, per_token).sigmoid()
        kernels.add_experts(inputs, Experts(up, down, 2, count, scales_inputs=is_special), chosen, shares, out)
        results.append(out)
    return results


def busy_experts(trial: Trial, size: int, activation: Activation, per_token: int) -> list[Tensor]:
    """Run a mixture-of-experts layer with so many tokens per expert that it uses its largest tile."""
    return experts(trial, size, activation, per_token, loads=(65,))


def attention(
    trial: Trial, layer: Attention, chunks: list[tuple[int, int]] = _CHUNKS, *, fixed: bool = False
) -> list[Tensor]:
    """Run attention twice: with every optional feature, writing the cache, and then plainly for some of the tokens."""
    kernels, size, width = trial.kernels, layer.head_size, layer.heads * layer.head_size
    reach = layer.chunk or layer.window
    if reach and reach <= _LONGEST_REACH:
        chunks = [(reach + BLOCK_SIZE - 2, 3), *chunks]
    batch = mixed_batch(trial.rng, chunks)
    cache, tokens = _cache_before(trial, layer, batch), len(batch.positions)
    # Scores of about one, whatever the layer's scale. With large ones, rounding would decide the result.
    strength = size**-0.5 / layer.scale

    seen, out = _without_unseen_blocks(batch, layer), trial.unwritten(tokens, layer.heads * layer.value_size)
    plan = _fixed_plan(kernels, seen) if fixed and isinstance(kernels, CudaKernels) else kernels.plan(seen)
    if layer.latent:
        qkv = trial.normal(tokens, width, scale=strength)
        rotary = Rotary(key_norm=trial.norm(layer.latent), angles=_angles(trial, tokens, (size - layer.latent) // 2))
        kernels.store_latent(qkv, trial.normal(tokens, size), layer, rotary, cache, plan)
    else:
        qkv = trial.normal(tokens, 2 * width + 2 * layer.kv_heads * size)
        scales = trial.floats(tokens, scale=0.2).exp() * strength
        rotary = Rotary(trial.norm(size), trial.norm(size), trial.norm(size), _angles(trial, tokens, size // 4), scales)
        kernels.store(qkv, layer, rotary, cache, plan)
    kernels.attend(qkv, layer, cache, plan, out, trial.floats(layer.heads) + 2)

    kept = np.union1d(batch.starts[:-1], batch.starts[1:] - 1)
    some = Batch(batch.positions[kept], np.searchsorted(kept, batch.starts), batch.block_tables)
    plan, queries = kernels.plan(_without_unseen_blocks(some, layer)), trial.normal(len(kept), width, scale=strength)
    some_out = trial.unwritten(len(kept), out.shape[1])
    kernels.store(queries, layer, Rotary(angles=_angles(trial, len(kept), size // 2)), None, plan)
    kernels.attend(queries, layer, cache, plan, some_out)
    return [out, some_out, qkv, cache]


def long_attention(trial: Trial, layer: Attention) -> list[Tensor]:
    """Attend over a long prompt, with the kind of plan that a CUDA graph uses."""
    return attention(trial, layer, _LONG_CHUNKS, fixed=True)


def _fixed_plan(kernels: CudaKernels, batch: Batch) -> Plan:
    """Make a CUDA graph's plan with so few programs that each takes several tiles, as in a full step."""
    buffer = kernels.zeros((fixed_size(len(batch.positions), batch.block_tables.size),), torch.int64)
    return replace(kernels.fixed_plan(batch, buffer), narrow_room=2, wide_room=1)


def encoding(trial: Trial, layer: Attention, lengths: tuple[int, ...] = (1, 17, 150, 5)) -> list[Tensor]:
    """Run an encoder's layer norm and, separately, its attention, which is rotary unless it has position biases."""
    kernels, tokens, width = trial.kernels, sum(lengths), layer.heads * layer.head_size
    normed, out = trial.normal(3, width) + 2, trial.unwritten(tokens, width)
    kernels.layer_norm(normed, LayerNorm(trial.norm(width).scale, trial.floats(width), 1e-6), normed)
    biases = trial.floats(layer.heads, 2 * (max(lengths) + BLOCK_SIZE) + 1) if layer.biased else None
    angles = None if layer.biased else _angles(trial, tokens, layer.head_size // 2)
    plan = kernels.plan(Batch.of_texts(np.array(lengths), layer.window))
    kernels.attend_within(trial.normal(tokens, 3 * width), layer, angles, biases, plan, out)
    return [normed, out]


def mixed_batch(rng: np.random.Generator, chunks: list[tuple[int, int]]) -> Batch:
    """Build a batch with shuffled blocks and one sequence for each (cached tokens, new tokens) pair in `chunks`.

    The last sequences share a prefix, if there are enough. Tokens may attend forward within runs of five.
    """
    cached, new = np.array(chunks).T
    blocks = -(-(cached + new) // BLOCK_SIZE)
    tables = np.full((len(chunks), blocks.max()), NO_BLOCK, np.int32)
    tables[np.arange(blocks.max()) < blocks[:, None]] = rng.permutation(blocks.sum())
    if len(chunks) >= _SHARERS:
        tables[-_SHARERS:, :_SHARED_BLOCKS] = tables[-1, :_SHARED_BLOCKS]
    positions = np.concatenate([np.arange(first, first + count) for first, count in chunks])
    last_visible = np.minimum(positions // 5 * 5 + 4, np.repeat(cached + new - 1, new))
    return Batch(positions, np.cumsum([0, *new]), tables, last_visible)


def _without_unseen_blocks(batch: Batch, layer: Attention) -> Batch:
    positions, starts = batch.positions[:, None], np.arange(batch.block_tables.shape[1]) * BLOCK_SIZE
    firsts = positions - (positions % layer.chunk if layer.chunk else layer.window - 1 if layer.window else positions)
    is_seen = np.logical_or.reduceat((starts <= positions) & (starts + BLOCK_SIZE > firsts), batch.starts[:-1])
    return replace(batch, block_tables=np.where(is_seen, batch.block_tables, NO_BLOCK))


def _cache_before(trial: Trial, layer: Attention, batch: Batch) -> Tensor:
    """Build a random KV cache as it is before the step, with NaN around its blocks and in every unwritten slot."""
    shape, count = trial.kernels.block_shape(layer), int(batch.block_tables.max()) + 2
    cache = trial.unwritten(1 + count, 2, *shape)[1:, 1]
    cache.copy_(trial.normal(count, *shape))
    is_empty = np.ones((count, BLOCK_SIZE), bool)
    is_empty[-1] = False  # The reference takes the last block for NO_BLOCK.
    for table, cached in zip(batch.block_tables, batch.positions[batch.starts[:-1]], strict=True):
        is_empty[table[np.arange(cached) // BLOCK_SIZE], np.arange(cached) % BLOCK_SIZE] = False
    return cache.masked_fill_(trial.kernels.upload(is_empty)[:, None, :, None, None], torch.nan)


def _angles(trial: Trial, tokens: int, count: int) -> Tensor:
    turns = trial.floats(tokens, count, scale=3)
    return torch.stack([turns.cos(), turns.sin()], dim=1)


def copies(trial: Trial) -> list[Tensor]:
    """Copy five ranges of random memory. Each of the last three copies depends on an earlier one."""
    memory = trial.kernels.upload(trial.rng.integers(256, size=2**16, dtype=np.uint8))
    ranges = [(0, 32768, 20000), (20000, 60000, 16), (32784, 1600, 4800), (48, 33008, 160), (64000, 33040, 32)]
    trial.kernels.copy_blocks(memory, ranges)
    return [memory]


def recurrence(trial: Trial, layer: Recurrence, runs: list[tuple[int, list[int]]] = _RUNS) -> list[Tensor]:
    kernels, (layer, inputs, outputs) = trial.kernels, random_recurrence(trial, layer)
    targets = np.concatenate([own for _, own in runs])
    starts = np.cumsum([0, *(len(own) for _, own in runs)])
    batch = StateBatch(starts, np.array([source for source, _ in runs]), targets)
    size = kernels.state_size(layer)
    memory = trial.floats(int(targets.max()) + 2, size + 16, scale=0.3)
    memory[0] = torch.nan  # Where NO_STATE would point.
    out = trial.unwritten(len(targets), outputs)
    kernels.recur(trial.normal(len(targets), inputs), layer, memory[1:, :size], kernels.plan_states(batch), out)
    return [out, memory, memory[:, : layer.convolution.weight[1:].numel()]]


def random_recurrence(trial: Trial, layer: Recurrence) -> tuple[Recurrence, int, int]:
    """Return a recurrent layer of the same shape with random weights, its input width and its output width."""
    taps, channels = layer.convolution.weight.shape
    convolution = Convolution(trial.floats(taps, channels, scale=0.5), trial.floats(channels, scale=0.5))
    if isinstance(layer, ShortConvolution):
        return ShortConvolution(convolution), 3 * channels, channels
    heads, width = layer.heads, layer.heads * layer.head_size
    decay, step_bias = -trial.floats(heads).sigmoid(), trial.floats(heads) - 1
    layer = replace(layer, convolution=convolution, decay=decay, step_bias=step_bias)
    if isinstance(layer, DeltaNet):
        return replace(layer, norm=trial.norm(layer.head_size)), channels + width + 2 * heads, width
    assert isinstance(layer, Mamba)
    return replace(layer, skip=trial.floats(heads)), channels + width + heads, width


def masks(trial: Trial, size: int) -> list[Tensor]:
    kernels, words = trial.kernels, trial.rng.integers(2**32, size=(3, mask_words(size)), dtype=np.uint32)
    inputs, head = trial.normal(3, 32), kernels.pack(trial.matrix(size, 32))
    masked, capped, in_place = (trial.floats(3, size) for _ in range(3))
    kernels.masked_linear(inputs, head, words, masked)
    kernels.masked_linear(inputs, head, None, capped, softcap=1.5)
    kernels.apply_masks(in_place, words)
    return [masked, capped, in_place]


def penalties(trial: Trial, size: int) -> list[Tensor]:
    logits, places = trial.floats(2, size), trial.rng.permutation(2 * size)[:size]
    trial.kernels.penalize(logits, places, trial.rng.uniform(0.5, 2, (size, 3)).astype(np.float32))
    return [logits]


def draws(trial: Trial, size: int) -> list[Tensor]:
    keys = trial.rng.integers(2**64, size=2 * len(_DRAWS), dtype=np.uint64)
    settings = np.array([(key, *draw) for key, draw in zip(keys, 2 * _DRAWS, strict=True)], SAMPLING_ROW)
    logits = trial.normal(len(settings), size, scale=2).float()
    logits[len(_DRAWS) :, 7:] = -torch.inf
    logits[-1] = -torch.inf
    return [torch.tensor(trial.kernels.sample(logits, settings))]
