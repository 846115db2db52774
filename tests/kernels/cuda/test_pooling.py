"""Pooling models give the same vectors on the Triton kernels as in transformers."""

import pytest
import torch

from .support import use_device

# isort: split
from rayform.kernels.cuda import check
from tests.actors.engine.pooling.support import modules, save_pooler, start, states_of, text_of, vectors


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on masked lanes.
@pytest.mark.parametrize(("model_type", "dtype"), [("mpnet", "auto"), ("modernbert", "float32")])
def test_a_model_passes_its_self_check_and_matches_transformers(tmp_path, monkeypatch, caplog, model_type, dtype):
    use_device(monkeypatch)
    every = check.cases_for  # The cases that decoders share have their own tests.
    own = ("encoding", "activations")
    monkeypatch.setattr(check, "cases_for", lambda *sizes: [case for case in every(*sizes) if case[0] in own])
    model, texts = save_pooler(tmp_path, model_type, files=modules({"pooling_mode": "mean"})), ["a", text_of(40)]
    actual = vectors(start(tmp_path, device="cuda", dtype=dtype), texts)
    assert "self-check" not in caplog.text
    expected = torch.stack([states_of(model, text).mean(0) for text in texts])
    tolerance = 1e-4 if dtype == "float32" else 1e-2  # By default, an encoder runs in float16.
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
