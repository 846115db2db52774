"""Writes a checkpoint as each published format stores it, and a dense twin that holds exactly the same weights."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r"(_proj\w*|\.w[123]|_linear)\.weight$"
STACKED_EXPERTS = r"experts\.(gate_up|down)_proj$"


def pack(nibbles):
    """Eight neighbours along the last axis in each int32, lowest bits first."""
    padded = torch.nn.functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8))
    return (padded.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def tiles(weight, height, width):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def spread(values, weight, height, width):
    return values.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]


def eight_bits(weight, group, *, dtype, block, suffix="_scale"):
    height, width = {"row": (1, weight.shape[1]), "whole": weight.shape, "square": (group, group)}[block]
    largest = 448 if dtype.is_floating_point else 127
    scales = (tiles(weight, height, width).abs().amax((1, 3)) / largest).to(torch.bfloat16)
    values = (weight / spread(scales, weight, height, width)).clamp(-largest, largest)
    codes = (values if dtype.is_floating_point else values.round()).to(dtype)
    stored = {"weight": codes, f"weight{suffix}": scales.squeeze() if block == "whole" else scales}
    return stored, codes.float() * spread(scales, weight, height, width)


def four_bits(weight, group, symmetric):
    """Nibbles [outputs, inputs], zeros and scales [outputs, groups], and the weights that they stand for."""
    groups = tiles(weight, 1, group)
    low, high = groups.amin((1, 3)).clamp(max=0), groups.amax((1, 3)).clamp(min=0)
    scales = (torch.maximum(-low, high) / 7 if symmetric else (high - low) / 15).clamp(min=1e-6).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    if not symmetric:
        zeros[1, 0] = 0  # GPTQ stores one less, which borrows from the next nibble.
    steps, offsets = (spread(values, weight, 1, group) for values in (scales, zeros))
    nibbles = ((weight / steps).round() + offsets).clamp(0, 15)
    return nibbles, zeros, scales, (nibbles - offsets) * steps


def w4a16(weight, group, symmetric=True):
    nibbles, zeros, scales, dense = four_bits(weight, group, symmetric)
    stored = {"weight_packed": pack(nibbles), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return stored | ({} if symmetric else {"weight_zero_point": pack(zeros.T).T}), dense


def awq(weight, group):
    nibbles, zeros, scales, dense = four_bits(weight, group, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    qweight, qzeros = (pack(part.T.unflatten(1, (-1, 8))[..., order].flatten(1)) for part in (nibbles, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, dense


def gptq(weight, group, symmetric=True, less=1):
    nibbles, zeros, scales, dense = four_bits(weight, group, symmetric)
    order = torch.arange(weight.shape[1], dtype=torch.int32) // group
    return {"qweight": pack(nibbles).T, "qzeros": pack(zeros.T - less), "scales": scales.T, "g_idx": order}, dense


def mxfp4(weight, group):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2) / 6).log2().ceil()
    nibbles = ((groups / exponents.exp2()[..., None])[..., None] - FP4).abs().argmin(-1)
    blocks = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).to(torch.uint8)
    dense = (FP4[nibbles] * exponents.exp2()[..., None]).flatten(1)
    return {"weight_blocks": blocks, "weight_scales": (exponents + 127).to(torch.uint8)}, dense


def compressed(layout, **weights):
    inputs = {"type": weights["type"], "num_bits": 8, "dynamic": True, "strategy": "token"}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs if weights["num_bits"] == 8 else None,
    }
    described = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return described | {"ignore": ["lm_head"], "kv_cache_scheme": None, "sparsity_config": {}, "transform_config": {}}


def formats(group):
    """For each name: what converts a matrix, and the `quantization_config`."""
    fp8 = partial(eight_bits, dtype=torch.float8_e4m3fn)
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group}
    plain = {"bits": 4, "group_size": group}
    return {
        "w8a8": (
            partial(eight_bits, dtype=torch.int8, block="row"),
            compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
        ),
        "fp8-rows": (
            partial(fp8, block="row"),
            compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
        ),
        "fp8-compressed-blocks": (
            partial(fp8, block="square"),
            compressed("float-quantized", type="float", num_bits=8, strategy="block", block_structure=[group] * 2),
        ),
        "fp8-blocks": (
            partial(fp8, block="square", suffix="_scale_inv"),
            {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [group] * 2},
        ),
        "fp8-whole": (
            partial(fp8, block="whole", suffix="_scale_inv"),
            {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        ),
        "modelopt": (partial(fp8, block="whole"), {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}),
        "w4a16": (w4a16, compressed("pack-quantized", **int4, actorder="weight")),
        "w4a16-asymmetric": (partial(w4a16, symmetric=False), compressed("pack-quantized", **int4, symmetric=False)),
        "awq": (awq, plain | {"quant_method": "awq", "zero_point": True, "version": "GEMM"}),
        "gptq": (gptq, plain | {"quant_method": "gptq", "sym": True, "desc_act": False}),
        "gptq-asymmetric": (partial(gptq, symmetric=False), plain | {"quant_method": "gptq", "sym": False}),
        "gptq-v2": (
            partial(gptq, symmetric=False, less=0),
            plain | {"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq_v2"},
        ),
        "mxfp4": (mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
    }


def write(model, name, folder, modules=PROJECTIONS, group=32):
    """Returns the folders of the checkpoint and of its twin. The tensors that match `modules` are quantized."""
    convert, described = formats(group)[name]
    quantized, twin = (shutil.copytree(model, Path(folder, each)) for each in ("quantized", "twin"))
    dense = {key: tensor.clone() for key, tensor in load_file(twin / "model.safetensors").items()}
    stored = dict(dense)
    for key in [key for key in dense if re.search(modules, key) and dense[key].ndim in (2, 3)]:
        weight = stored.pop(key).float()
        if weight.ndim == 2:
            parts, dense[key] = convert(weight, group)
        else:  # Stacked experts. gpt-oss's are transposed when dense, and not in MXFP4.
            turned = (lambda matrix: matrix.T) if name == "mxfp4" else (lambda matrix: matrix)
            experts, twins = zip(*(convert(turned(matrix), group) for matrix in weight), strict=True)
            parts = {part: torch.stack([expert[part] for expert in experts]) for part in experts[0]}
            dense[key] = torch.stack([turned(matrix) for matrix in twins])
        for part, tensor in parts.items():
            own = key + part.removeprefix("weight") if part.startswith("weight") else key.removesuffix("weight") + part
            stored[own] = tensor.contiguous()
    assert stored.keys() != dense.keys()
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    save_file({key: tensor.contiguous() for key, tensor in dense.items()}, twin / "model.safetensors", {"format": "pt"})
    describe(quantized, described)
    return str(quantized), str(twin)


def describe(folder, described, key="quantization_config"):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: described}))
