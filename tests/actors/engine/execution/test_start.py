"""What a first start on a GPU may meet: float16's range, a missing compiler, and a link between ranks that fails."""

import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayform import SamplingParams
from rayform.actors.engine.execution import advice, gpu, rendezvous
from rayform.kernels.reference import Kernels
from tests.actors.engine.models.formats.quantize import describe
from tests.actors.engine.support import generate, save_tiny, start


@pytest.mark.parametrize(("scale", "dtype"), [(1, torch.float16), (3e4, torch.float32)])
def test_a_model_that_overflows_in_float16_runs_in_float32(tmp_path, monkeypatch, caplog, scale, dtype):
    model = save_tiny(tmp_path, dtype="bfloat16")
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= scale
    assert weights["model.layers.0.mlp.down_proj.weight"].half().isfinite().all()
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(gpu, "find_gpu", lambda config: torch.device("cpu"))
    monkeypatch.setattr(gpu, "checked_kernels", lambda device, dtype, *_: Kernels(device, dtype))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated: False)

    engine = start(model, dtype="auto")
    assert engine._runner.kernels.dtype == dtype
    assert ("overflows in float16" in caplog.text) == (dtype == torch.float32)
    assert generate(engine, ["yes"], SamplingParams(max_tokens=2))[0].outputs[0].valid


@pytest.mark.parametrize(
    ("named", "has_bfloat16", "asked", "dtype"),
    [
        (None, True, "auto", torch.bfloat16),
        ("float32", False, "auto", torch.float16),
        ("float16", True, "auto", torch.float16),
        (None, True, "float32", torch.float32),
    ],
)
def test_on_a_gpu_auto_never_starts_from_float32(tmp_path, monkeypatch, named, has_bfloat16, asked, dtype):
    model = save_tiny(tmp_path)
    describe(model, named, "dtype")
    monkeypatch.setattr(gpu, "find_gpu", lambda config: torch.device("cpu"))
    monkeypatch.setattr(gpu, "checked_kernels", lambda device, dtype, *_: Kernels(device, dtype))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated: has_bfloat16)
    assert start(model, dtype=asked)._runner.kernels.dtype == dtype


def test_an_image_without_a_compiler_is_told_what_to_install(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install gcc" in advice.remedy_for_kernels()


def test_an_old_driver_is_named_with_its_remedies(tmp_path, monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\n")
    monkeypatch.setattr(advice, "DRIVER_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", refuse)
    for fact in ("driver 550.54.15 supports CUDA 12.4", "needs CUDA 13.0", "580 or later", "pip install torch=="):
        assert fact in advice.why_no_gpu()


def test_a_link_that_hangs_or_adds_wrongly_names_the_switch(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"has not ended.*NCCL_P2P_DISABLE=1"):
        patch.setattr(rendezvous, "LINK_SECONDS", 0.01)
        rendezvous.within_deadline((never := threading.Event()).wait, 2)
    never.set()
    monkeypatch.setattr(rendezvous.dist, "all_reduce", lambda values: None)
    with pytest.raises(RuntimeError, match=r"came out wrong.*NCCL_P2P_DISABLE=1"):
        rendezvous.within_deadline(lambda: rendezvous.prove_sum(0, 2, torch.device("cpu")), 2)
