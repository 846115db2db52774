"""Chooses each product's tile by timing the model's own launches, at the first start on a kind of GPU."""

import hashlib
import json
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

LEAST_GAIN = 0.03
"""The smallest relative speedup for which a tile is preferred. Less may be timing noise."""
TOLERANCE = 0.02
"""The allowed relative error in each row of a result. Another tile only changes the order of sums."""
MOST = {"rows": 256, "columns": 256, "depth": 256, "warps": 8, "stages": 6}
LEAST = {"rows": 16, "columns": 16, "depth": 16, "warps": 2, "stages": 2}


@dataclass(frozen=True, slots=True)
class Tile:
    """A matrix product's block sizes and launch options. In attention, columns are keys and depth is a whole head."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


Launch = Callable[[Tile], object]


class Tuner:
    """Autotunes the tile for each kernel shape. Outside of `tuning` it times nothing, and new shapes get defaults."""

    def __init__(self) -> None:
        self.chosen: dict[Hashable, Tile] = {}
        self._deadline = 0.0
        self._disk: Any = None

    @contextmanager
    def tuning(self, gpu_name: str, seconds: float) -> Iterator[None]:
        """Autotune new shapes inside this context, for at most `seconds`.

        A finished choice stays in Triton's cache until the kernels change.
        """
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        self._disk = get_cache_manager(_digest((gpu_name, triton.__version__, sources)))
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._disk = None

    def launch(self, shape: Hashable, default: Tile, launch: Launch, outs: tuple[Tensor, ...], **most: int) -> None:
        """Call `launch` with the tile chosen for `shape`, autotuning a new shape first if inside `tuning`.

        `launch` must write only to `outs`. `most` gives upper bounds for the tile's fields; 0 keeps the default's
        value.
        """
        if self._disk and shape not in self.chosen:
            name = f"{_digest(shape)}.json"
            if path := self._disk.get_file(name):
                self.chosen[shape] = Tile(*json.loads(Path(path).read_text()))
            else:
                self.chosen[shape], is_finished = self._fastest(default, launch, outs, MOST | most)
                if is_finished:  # Otherwise the next start times it again.
                    self._disk.put(json.dumps(astuple(self.chosen[shape])), name)
        launch(self.chosen.get(shape, default))

    def _fastest(
        self, default: Tile, launch: Launch, outs: tuple[Tensor, ...], most: dict[str, int]
    ) -> tuple[Tile, bool]:
        """Return the fastest tile found by changing one field at a time, and whether the search finished.

        A tile must give the results of the default, which the self-check covers.
        """
        best, before, is_finished = default, list[Tensor](), False
        if time.monotonic() >= self._deadline:
            return best, False
        with suppress(Exception):  # Such as no memory for the copies. The model itself may well run.
            before = [out.clone() for out in outs]
            launch(default)
            expected, least = [out.clone() for out in outs], milliseconds(launch, default)
            for field in ("stages", "warps", "columns", "rows", "depth"):
                for tile in _neighbours(best, field, most[field]):
                    if time.monotonic() < self._deadline:
                        _restore(outs, before)
                        with suppress(Exception):  # It does not compile, or needs more shared memory than there is.
                            launch(tile)
                            is_right = all(map(_agrees, outs, expected, before))
                            if is_right and (taken := milliseconds(launch, tile)) < least * (1 - LEAST_GAIN):
                                best, least = tile, taken
            is_finished = time.monotonic() < self._deadline
        _restore(outs, before)
        return best, is_finished


def milliseconds(launch: Launch, tile: Tile) -> float:
    return float(do_bench(lambda: launch(tile), warmup=2, rep=20, return_mode="median"))


def _neighbours(tile: Tile, field: str, most: int) -> list[Tile]:
    value = getattr(tile, field)
    values = (value + 1, value - 1) if field == "stages" else (2 * value, value // 2)
    return [replace(tile, **{field: each}) for each in values if LEAST[field] <= each <= most]


def _restore(outs: tuple[Tensor, ...], before: list[Tensor]) -> None:
    for out, values in zip(outs, before, strict=False):
        out.copy_(values)


def _agrees(actual: Tensor, expected: Tensor, before: Tensor) -> bool:
    """Return whether `actual` matches `expected` in each row, so that a large row hides no other row's error.

    Values that no launch writes, which still equal `before`, may be anything.
    """
    actual, expected, before = (values.nan_to_num(0, 0, 0) for values in (actual, expected, before))
    errors, sizes = (
        torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32)
        for values in (actual - expected, expected * (expected != before))
    )
    return bool((errors <= TOLERANCE * sizes).all())


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
