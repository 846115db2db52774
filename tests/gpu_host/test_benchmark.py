"""The benchmark's own models, at their full size."""

import logging
from itertools import islice

import pytest

from benchmarks.gpu.contestants import time_rayform
from benchmarks.gpu.workloads import MODELS, Setting, loads, save_without_weights


@pytest.mark.parametrize("name", MODELS)
def test_each_load_runs(tmp_path, monkeypatch, name):
    monkeypatch.setattr(logging.getLogger("rayform"), "handlers", [])  # It adds one that raises.
    save_without_weights(MODELS[name], tmp_path)
    # The check of the answers comes after these. It reads values, which the null device does not have.
    figures = islice(time_rayform(Setting(str(tmp_path), "cuda", "bfloat16", loads(8))), 5)
    assert [each.get("load") for each in figures] == [None, "extract", "freeform", "logprobs", "documents"]
