"""A graph keeps its launches as they were recorded, and sees only what has changed in their memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .support import DEVICE, triton

# isort: split
from rayform.kernels.batch import NO_STATE, StateBatch
from rayform.kernels.cuda import cases, plan, tuning
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.reference import Kernels
from rayform.kernels.specs import Activation, Attention, Experts, Rotary

from .specs import delta_net, routing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on infinities.
]

TUNED, REFERENCE = CudaKernels(DEVICE, torch.float32, tuning.Gpu(multiprocessors=2)), Kernels(DEVICE, torch.float32)
TOKENS, LAYER = 24, Attention(2, 1, 16, 0.25, window=700)


@pytest.fixture
def trial():
    return cases.Trial(TUNED, torch.float32)


def int64s(size):
    return torch.zeros(size, dtype=torch.int64, device=DEVICE)


@pytest.mark.parametrize("chunks", [[(3, 24)], [(900, 1), (0, 5), *[(130, 2)] * 9]], ids=["prompt", "split and shared"])
def test_attention_follows_the_buffer_of_a_fixed_plan(trial, chunks):
    batch = cases.mixed_batch(trial.rng, chunks)
    buffer = int64s(plan.fixed_size(TOKENS, batch.block_tables.size))
    recorded = TUNED.fixed_plan(cases.mixed_batch(trial.rng, [(0, TOKENS)]), buffer)
    TUNED.fixed_plan(batch, buffer)

    qkv, cache, results = trial.normal(TOKENS, 64), trial.normal(50, *TUNED.block_shape(LAYER)), []
    for kernels, own_plan in ((TUNED, recorded), (REFERENCE, REFERENCE.plan(batch))):
        own_cache, out = cache.clone(), trial.unwritten(TOKENS, 32)
        kernels.store(qkv, LAYER, Rotary(), own_cache, own_plan)
        kernels.attend(qkv, LAYER, own_cache, own_plan, out)
        results.append([out, own_cache])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("lengths", [[1] * TOKENS, [10, 1, 13]], ids=["steps", "prompts"])
def test_a_recurrence_follows_the_buffer_of_a_fixed_plan(monkeypatch, trial, lengths):
    monkeypatch.setattr(tuning, "FIXED_SCANS", 2)  # So that programs take several sequences.
    buffer, starts, targets = int64s(plan.fixed_state_size(TOKENS)), np.cumsum([0, *lengths]), np.full(TOKENS, NO_STATE)
    recorded = TUNED.fixed_state_plan(StateBatch(np.array([0, TOKENS]), targets[:1], targets), buffer)
    targets[starts[1:] - 1] = np.arange(len(lengths))
    batch = StateBatch(starts, np.arange(len(lengths)), targets)
    TUNED.fixed_state_plan(batch, buffer)

    layer, inputs, outputs = cases.random_recurrence(trial, delta_net(1, 1, 16, 16))
    projected, states, results = trial.normal(TOKENS, inputs), trial.floats(TOKENS, TUNED.state_size(layer)), []
    for kernels, own_plan in ((TUNED, recorded), (REFERENCE, REFERENCE.plan_states(batch))):
        own_states, out = states.clone(), trial.unwritten(TOKENS, outputs)
        kernels.recur(projected, layer, own_states, own_plan, out)
        results.append([out, own_states])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


class Nodes(TorchDispatchMode):
    """The names of Triton's launches, which do not run, and of torch's operations that compute."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        monkeypatch.setattr(
            triton.KernelInterface, "__getitem__", lambda own, grid: lambda *_, **__: self.names.append(own.__name__)
        )

    def __torch_dispatch__(self, operation, types, arguments, options=None):
        if not operation.is_view and "empty" not in operation.name():
            self.names.append(operation.name())
        return operation(*arguments, **options or {})


def test_a_layer_with_experts_is_14_nodes(monkeypatch, trial):
    step = TUNED.fixed_plan(cases.mixed_batch(trial.rng, [(0, TOKENS)]), int64s(plan.fixed_size(TOKENS, 1)))
    rows, qkv, norm, cache = (
        trial.normal(TOKENS, 32),
        trial.normal(TOKENS, 64),
        trial.norm(32),
        trial.normal(1, 2, 64, 1, 16),
    )
    project, collect, router = (TUNED.pack(trial.matrix(outputs, 32)) for outputs in (64, 32, 4))
    up, down = (
        TUNED.pack_experts(trial.matrix(4, 32, 32), None, Activation()),
        TUNED.pack_experts(trial.matrix(4, 32, 16)),
    )
    rules, residual = replace(routing(4, 2), scales=trial.floats(4)), rows.clone()
    with Nodes(monkeypatch) as nodes:
        TUNED.rms_norm(residual, norm, rows)
        TUNED.linear(rows, project, qkv)
        TUNED.store(qkv, LAYER, Rotary(), cache, step)
        TUNED.attend(qkv, LAYER, cache, step, rows)
        TUNED.add_linear(rows, collect, residual)
        TUNED.rms_norm(residual, norm, rows)
        TUNED.add_experts(rows, Experts(up, down, 0, 4), *TUNED.route(rows, router, rules), residual)
    assert len(nodes.names) == 14, nodes.names
