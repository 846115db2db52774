"""Tiles that are chosen by timing."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from .support import DEVICE

# isort: split
from rayform.kernels.cuda import cases, check, tuner
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.tuner import Tile, Tuner
from rayform.kernels.specs import Activation, Attention

DEFAULT = Tile(64, 64, 64, 4, 3)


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
