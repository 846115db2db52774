"""What is not implemented is refused by name, and a checkpoint that contradicts its config gives no answers."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.formats.registry import Quantization
from rayform.params.config import EngineConfig
from tests.actors.engine.support import save_tiny

from ..support import logits_of_ranks
from .quantize import compressed, describe, formats, write

AWQ, GPTQ, FP8, W8A8 = (formats(32)[name][1] for name in ("awq", "gptq", "fp8-blocks", "w8a8"))


def packed(**changes):
    return compressed("pack-quantized", **{"type": "int", "num_bits": 4, "group_size": 32} | changes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method set to "bitsandbytes"'),
        ({"load_in_4bit": True}, "quant_method set to null"),
        (AWQ | {"version": "gemv"}, 'awq weights with version set to "gemv"'),
        (AWQ | {"zero_point": False}, "zero_point set to false"),
        (AWQ | {"group_size": 24}, "group_size set to 24"),
        (AWQ | {"bits": "four"}, r"cannot be read .*\$\.bits"),
        (GPTQ | {"bits": 3}, "bits set to 3"),
        (GPTQ | {"desc_act": True}, "desc_act set to true"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format set to "marlin"'),
        (GPTQ | {"dynamic": {r".*\.mlp\..*": {"bits": 2}}}, "bits set to 2"),
        (FP8 | {"fmt": "e5m2"}, 'fmt set to "e5m2"'),
        (W8A8 | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme set"),
        (W8A8 | {"transform_config": {"config_groups": {}}}, "transform_config set"),
        (W8A8 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W8A8 | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (W8A8 | {"ignore": ["re:("]}, r"the pattern 're:\('"),
        (compressed("int-quantized", type="int", num_bits=8, symmetric=False), "symmetric of 8-bit weights"),
        (packed(num_bits=2), "num_bits of pack-quantized weights set to 2"),
        (packed(actorder="group"), 'actorder set to "group"'),
    ],
)
def test_options(described, cause):
    with pytest.raises(ValueError, match=cause):
        Quantization.of(described, None)


def test_the_refusal_comes_before_any_weights_and_names_the_model(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ValueError, match='it has dense weights, but quantization is "awq"'):
        Checkpoint(EngineConfig(model=folder, quantization="awq"))
    describe(folder, GPTQ | {"desc_act": True})
    with pytest.raises(ValueError, match=r"model \(llama\) is not supported: it has gptq weights with desc_act"):
        Checkpoint(EngineConfig(model=folder))
    describe(folder, None)
    for text, cause in [
        ('{"quantization": {"quant_algo": "NVFP4"}}', 'quant_algo set to "NVFP4"'),
        ("[]", "cannot be read"),
    ]:
        (folder / "hf_quant_config.json").write_text(text)
        with pytest.raises(ValueError, match=cause):
            Checkpoint(EngineConfig(model=folder))


def test_a_model_on_transformers_layers(tmp_path):
    with pytest.raises(ValueError, match="transformers' own layers, where quantized weights are not supported"):
        logits_of_ranks(save_tiny(tmp_path, "olmo2"), 1, quantization="int8")


@pytest.mark.parametrize(
    ("name", "described", "cause"),
    [
        ("w8a8", None, "q_proj.weight is quantized, but config.json has no quantization_config"),
        ("awq", None, "is quantized, but config.json has no quantization_config"),
        ("w8a8", AWQ, "is quantized, in a way that is not implemented"),
        ("awq", GPTQ, r"qweight has the shape \[64, 8\], and the config implies \[8, 64\]"),
        ("awq", AWQ | {"group_size": 16}, "has 2 scales for 64 inputs, and the config implies groups of 16"),
        ("fp8-blocks", FP8 | {"weight_block_size": [16, 16]}, r"weight_scale_inv has the shape \[2, 2\]"),
    ],
)
def test_tensors_that_contradict_the_config(llama, tmp_path, name, described, cause):
    quantized, _ = write(llama, name, tmp_path, r"q_proj\.weight$")
    describe(quantized, described)
    with pytest.raises(ValueError, match=cause):
        logits_of_ranks(quantized, 1)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "cause"),
    [
        ("gptq", "g_idx", torch.arange(64, dtype=torch.int32) % 2, "g_idx shuffles the groups"),
        ("w4a16", "weight_g_idx", torch.arange(64, dtype=torch.int32) % 2, "g_idx shuffles the groups"),
        ("w8a8", "weight_scale", None, "lack the tensor layers.0.self_attn.q_proj.weight_scale"),
        ("w4a16-asymmetric", "weight_zero_point", None, "lack the tensor .*weight_zero_point"),
    ],
)
def test_a_tensor_that_is_missing_or_not_implemented(llama, tmp_path, name, tensor, value, cause):
    file = Path(write(llama, name, tmp_path)[0], "model.safetensors")
    tensors = load_file(file) | {f"model.layers.0.self_attn.q_proj.{tensor}": value}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(ValueError, match=cause):
        logits_of_ranks(str(file.parent), 1)
