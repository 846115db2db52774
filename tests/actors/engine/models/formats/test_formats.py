"""A quantized checkpoint gives the logits that transformers gives for its dense twin, on one rank or several."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rayform.actors.engine.models.formats.format import Stored
from rayform.actors.engine.models.formats.mxfp4 import Mxfp4
from rayform.kernels.quantized import Quantized
from tests.actors.engine.support import reference_logits, save_tiny

from ..support import KERNELS, PROBES, logits_of_ranks
from ..zoo import ZOO, reference_model
from .quantize import PROJECTIONS, STACKED_EXPERTS, describe, formats, write


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), attention_bias=True, mlp_bias=True)


@pytest.fixture
def packed(monkeypatch):
    """The matrices that the kernels are given."""
    matrices, pack = [], KERNELS.pack
    monkeypatch.setattr(KERNELS, "pack", lambda matrix, *rest: matrices.append(matrix) or pack(matrix, *rest))
    return matrices


def assert_like(twin, model, sizes=(1, 2), **arguments):
    expected = torch.stack([reference_logits(reference_model(twin), probe)[-1] for probe in PROBES.tolist()])
    for size in sizes:
        for logits in logits_of_ranks(model, size, **arguments):
            torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in formats(32) if name != "mxfp4"])
def test_each_format_on_ranks_that_cut_its_groups(llama, tmp_path, packed, name):
    quantized, twin = write(llama, name, tmp_path)
    assert_like(twin, quantized, (1, 4))
    assert [tuple(matrix.shape) for matrix in packed if not isinstance(matrix, Quantized)] == [(384, 64)] * 5


def test_modelopt_that_only_its_own_file_describes(llama, tmp_path):
    quantized, twin = write(llama, "modelopt", tmp_path)
    describe(quantized, None)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (quantized := Path(quantized)).joinpath("hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    unused = {f"model.layers.0.self_attn.k_proj.{name}": torch.tensor(0.1) for name in ("input_scale", "k_scale")}
    file = quantized / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items()} | unused, file)
    assert_like(twin, str(quantized), (1,), quantization="modelopt")


def test_fp8_under_torchs_name(llama, tmp_path):
    quantized, twin = write(llama, "fp8-blocks", tmp_path)
    describe(quantized, formats(32)["fp8-blocks"][1] | {"fmt": "float8_e4m3fn"})
    assert_like(twin, quantized, (1,))


@pytest.mark.parametrize(
    ("family", "name", "modules"),
    [
        ("gpt_oss", "mxfp4", STACKED_EXPERTS),
        ("qwen3_moe", "awq", PROJECTIONS),
        ("glm4_moe", "gptq", PROJECTIONS),
        ("deepseek_v3", "fp8-blocks", PROJECTIONS),
        ("qwen3_5_moe", "fp8-blocks", rf"{STACKED_EXPERTS}|(_proj|_qkv|_z)\.weight$"),
        ("qwen3_next", "w4a16", r"(_proj|_qkvz)\.weight$"),
        ("qwen3_vl_moe", "fp8-rows", r"language_model.*_proj\.weight$"),
        ("gemma4", "w4a16-asymmetric", r"language_model.*_proj\.weight$"),
        ("nemotron_h", "w8a8", PROJECTIONS),
        ("phi3", "gptq-asymmetric", PROJECTIONS),
        ("lfm2", "fp8-whole", PROJECTIONS),
    ],
)
def test_families(tmp_path, packed, family, name, modules):
    quantized, twin = write(ZOO[family](tmp_path / "dense"), name, tmp_path, modules)
    assert_like(twin, quantized)
    assert any(isinstance(matrix, Quantized) for matrix in packed)


@pytest.mark.parametrize("modules", [r"(k|gate)_proj\.weight$", r"layers\.1\..*_proj\.weight$", r"lm_head\.weight$"])
def test_a_checkpoint_that_is_quantized_in_part(llama, tmp_path, modules):
    quantized, twin = write(llama, "awq", tmp_path, modules)
    assert_like(twin, quantized)


def test_a_group_that_is_longer_than_a_row_or_does_not_divide_it(llama, tmp_path):
    for group in (64, 128):
        quantized, twin = write(llama, "gptq-asymmetric", tmp_path / str(group), group=group)
        assert_like(twin, quantized)


def test_the_config_under_its_older_key_and_the_name_that_vllm_has_for_it(llama, tmp_path):
    quantized, twin = write(llama, "w4a16", tmp_path)
    describe(quantized, None)
    describe(quantized, formats(32)["w4a16"][1], "compression_config")
    assert_like(twin, quantized, [1], quantization="compressed-tensors")


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_weights_are_rounded_as_they_load(tmp_path, kind):
    """int8 rounds the head too. A router is never rounded."""
    model = ZOO["qwen3_moe"](tmp_path / "dense")
    file = shutil.copytree(model, tmp_path / "twin") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for key, weight in tensors.items():
        if key.endswith("_proj.weight") or (kind == "int8" and key == "lm_head.weight"):
            scales = weight.abs().amax(1, keepdim=True) / (127 if kind == "int8" else 448)
            codes = (weight / scales).round() if kind == "int8" else (weight / scales).to(torch.float8_e4m3fn).float()
            weight.copy_(codes * scales)
    save_file(tensors, file, {"format": "pt"})
    assert_like(str(file.parent), model, quantization=kind)


def test_rounding_takes_only_what_a_checkpoint_has_left_dense(llama, tmp_path, packed):
    logits_of_ranks(write(llama, "awq", tmp_path, r"mlp.*_proj\.weight$")[0], 1, quantization="int8")
    assert [matrix.kind for matrix in packed] == ["int8", *["int8", "int8", "int4", "int4"] * 2]


def test_dummy_weights_have_the_format_of_the_config(llama, tmp_path, packed):
    quantized, _ = write(llama, "awq", tmp_path)
    whole, part = (logits_of_ranks(quantized, size, load_format="dummy")[0] for size in (1, 2))
    torch.testing.assert_close(part, whole, atol=1e-4, rtol=0)
    assert [getattr(matrix, "kind", None) for matrix in packed[:9]] == [None, *["int4"] * 8]


def test_mxfp4_is_read_as_transformers_reads_it():
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (6, 3, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(110, 135, (6, 3), generator=generator, dtype=torch.uint8)
    matrix = Mxfp4({}).read(Stored("down", {"down_blocks": blocks, "down_scales": scales}.get), (6, 96))
    assert torch.equal(matrix.dequantize(), convert_moe_packed_tensors(blocks[None], scales[None])[0].T.float())
