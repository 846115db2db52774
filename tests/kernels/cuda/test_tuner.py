"""Tiles that are chosen by timing."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from .support import DEVICE

# isort: split
from rayform.actors.engine.execution import tuning_steps
from rayform.actors.engine.models.cache import LayerCache
from rayform.kernels.cuda import cases, check, tuner
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.tuner import Tile, Tuner
from rayform.kernels.specs import Activation, Attention

DEFAULT = Tile(64, 64, 64, 4, 3)
LAYER = Attention(1, 1, 16, 0.25)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def tuned(monkeypatch, gpu_name="one", seconds=60):
    """The choice, and the launches that it took. Larger tiles are faster, but one is wrong and one does not fit."""
    monkeypatch.setattr(tuner, "milliseconds", lambda launch, tile: launch(tile) or 1 / (tile.rows * tile.columns))
    own, out, launched = Tuner(), torch.tensor([1, 1e30, torch.nan]), []

    def launch(tile):
        launched.append(tile)
        if tile.stages > 3:
            raise RuntimeError("out of shared memory")
        out[0] += 2 if tile.rows > 64 else 1

    with own.tuning(gpu_name, seconds):
        own.launch("shape", DEFAULT, launch, (out,))
    assert out[0] == 2
    own.launch("shape", DEFAULT, launch, (out,))
    assert launched[-1] == launched[-2]
    return launched[-1], len(launched) - 1


def test_the_fastest_right_tile_wins_and_is_remembered_for_its_gpu(monkeypatch):
    wider = replace(DEFAULT, columns=128)
    assert tuned(monkeypatch)[0] == wider
    assert tuned(monkeypatch) == (wider, 1)
    assert tuned(monkeypatch, "another", seconds=0) == (DEFAULT, 1)


def test_a_shape_that_the_time_did_not_reach_is_timed_at_the_next_start(monkeypatch):
    assert tuned(monkeypatch, seconds=0)[0] == DEFAULT
    with monkeypatch.context() as patch:  # The time runs out in the middle of the search.
        patch.setattr(tuner, "time", SimpleNamespace(monotonic=iter(range(100)).__next__))
        assert tuned(monkeypatch, seconds=4)[0] == DEFAULT
    assert tuned(monkeypatch)[0] == replace(DEFAULT, columns=128)


def run_tuning_steps(monkeypatch, forward):
    """Return the tiles chosen for a model of one layer, where every other tile is faster than the default."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "any")
    monkeypatch.setattr(tuner, "milliseconds", lambda launch, tile: 1 + (tile == DEFAULT))
    kernels = CudaKernels(DEVICE, torch.float32)
    cache = LayerCache.of_attention(LAYER, kernels, 2**15)
    model = SimpleNamespace(
        kernels=kernels,
        caches=[cache],
        prepare=lambda inputs: inputs.batches[cache.kind],
        forward=lambda batch: forward(kernels, cache.blocks, batch),
    )
    tuning_steps.tune(model, 100, 2**15, 4, 8192, 2**30)
    return kernels.gpu.tuner.chosen


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_tile_that_reads_the_wrong_blocks_is_refused(monkeypatch, is_wrong):
    def forward(kernels, blocks, batch):
        out = torch.zeros(2, 16, device=DEVICE)

        def launch(tile):
            table = batch.block_tables[0].tolist()
            out[0] = 1000  # A large row, which is right.
            out[1] = 1e-3 + blocks[table[-1:] if is_wrong and tile != DEFAULT else table].mean((0, 1, 2, 3))

        kernels.gpu.tuner.launch("decode", DEFAULT, launch, (out,))

    assert (run_tuning_steps(monkeypatch, forward)["decode"] == DEFAULT) == is_wrong


def test_prompts_of_each_length_get_a_tile_of_their_own(monkeypatch):
    shapes = []

    def forward(kernels, blocks, batch):
        monkeypatch.setattr(kernels.gpu.tuner, "launch", lambda shape, *_, **__: shapes.append(shape))
        rows = torch.empty(len(batch.positions), 16, device=DEVICE)
        if np.diff(batch.starts)[0] > 1:
            kernels.attend(rows, LAYER, blocks, kernels.plan(batch), rows)

    run_tuning_steps(monkeypatch, forward)
    timed, shapes, rng = set(shapes), [], np.random.default_rng(0)
    for length in (300, 2000, 30000):
        forward(CudaKernels(DEVICE, torch.float32), None, cases.mixed_batch(rng, [(length - 200, 200)]))
    assert len(timed) == 3 and set(shapes) == timed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case",
    [
        partial(cases.attention, layer=Attention(2, 1, 16, 0.25), chunks=[(50, 20), (70, 1)]),
        partial(cases.experts, size=32, activation=Activation(), per_token=1),
    ],
    ids=["attention", "experts"],
)
def test_every_tile_that_may_be_tried_is_right(monkeypatch, case):
    """Each that is timed has agreed with the default, and the last of them is held against the reference."""
    kernels, tried, timed, neighbours = CudaKernels(DEVICE, torch.float16), [], [], tuner._neighbours

    def of_another_shape(tile, field, most):
        tiles = neighbours(tile, field, most) if field not in ("stages", "warps") else []  # No value depends on those.
        tried.extend(tiles)
        return tiles

    monkeypatch.setattr(tuner, "_neighbours", of_another_shape)
    monkeypatch.setattr(tuner, "milliseconds", lambda launch, tile: timed.append(tile) or 0.9 ** len(timed))
    with kernels.gpu.tuner.tuning("any", 600):
        assert check.error_of(case, kernels) <= check.TOLERANCES[kernels.dtype]
    assert tried and len(timed) == len(tried) + len(kernels.gpu.tuner.chosen)
