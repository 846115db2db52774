"""Builds the kernels for a GPU that is not there, with the arguments that the backend really passes.

    python -m tests.kernels.cuda.compile_only 90 qwen3 families

It prints a line of JSON for each binary. It needs a process without TRITON_INTERPRET.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rayform.kernels.batch import SAMPLING_ROW, StateBatch
from rayform.kernels.cuda import cases, fp8
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.quantized_products import by_group, multiply_experts
from rayform.kernels.cuda.tuning import Gpu
from rayform.kernels.quantized import Quantized, Scheme
from rayform.kernels.specs import Activation, Attention, Experts, Norm, Rotary, Routing, Weight

from .specs import delta_net, mamba, short_convolution

GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu(75, 40, 64 * 1024),
        Gpu(80, 108, 163 * 1024),
        Gpu(89, 58, 99 * 1024),
        Gpu(90, 132, 227 * 1024),
        Gpu(120, 170, 99 * 1024),
    )
}
BATCH = cases.mixed_batch(np.random.default_rng(0), [(0, 20), (600, 1)])
TOKENS = len(BATCH.positions)


def empty(kernels, *shape):
    """No kernel runs, so no page of it is touched."""
    return torch.empty(shape, dtype=kernels.dtype)


def attention(kernels, layer):
    size, plan, cache = layer.head_size, kernels.plan(BATCH), empty(kernels, 2, *kernels.block_shape(layer))
    qkv, norm = empty(kernels, TOKENS, (layer.heads + 2 * layer.kv_heads) * size), Norm(torch.empty(size), 1e-6)
    rotary = Rotary(norm, norm, angles=torch.empty(TOKENS, 2, 32 if layer.latent else size // 2))
    if layer.latent:
        kernels.store_latent(qkv, empty(kernels, TOKENS, size), layer, rotary, cache, plan)
    else:
        kernels.store(qkv, layer, rotary, cache, plan)
    kernels.attend(qkv, layer, cache, plan, empty(kernels, TOKENS, layer.heads * layer.value_size))


def experts(kernels, size, inner, routing, activation, token_counts, biased=False):
    count = len(routing.scales)
    up, down = (
        kernels.pack_experts(empty(kernels, count, *shape), empty(kernels, count, shape[0]) if biased else None, own)
        for shape, own in (((2 * inner, size), activation), ((size, inner), None))
    )
    for tokens in token_counts:
        rows = empty(kernels, tokens, size)
        choices = kernels.route(rows, kernels.pack(empty(kernels, count, size)), routing)
        kernels.add_experts(rows, Experts(up, down, 0, count), *choices, rows)


def qwen3(kernels):
    """Qwen3-8B and Qwen3-30B-A3B."""
    for size, kv_heads in ((4096, 8), (2048, 4)):
        rows = empty(kernels, 1, size)
        kernels.take_rows(rows, torch.zeros(1, dtype=torch.int64), rows)
        kernels.rms_norm(rows, Norm(torch.empty(size), 1e-6), rows)
        attention(kernels, Attention(32, kv_heads, 128, 128**-0.5))
    gate_up = kernels.pack(empty(kernels, 2 * 12288, 16), None, Activation())
    kernels.linear(empty(kernels, 1, 16), gate_up, empty(kernels, 1, 12288))
    experts(kernels, 2048, 768, Routing(8, "softmax", True, torch.empty(128)), Activation(), [16, 1024, 2048])
    logits = torch.empty(1, 151936)
    head = kernels.pack(empty(kernels, 151936, 16))
    kernels.masked_linear(empty(kernels, 1, 16), head, np.zeros((1, 4748), np.uint32), logits)
    kernels.penalize(logits, np.zeros(1, np.int64), np.zeros((1, 3), np.float32))
    kernels.sample(logits, np.zeros(1, SAMPLING_ROW))
    kernels.copy_blocks(torch.empty(32, dtype=torch.uint8), [(0, 16, 16)])


def largest_tiles(kernels):
    """Those of `qwen3` that use the most shared memory."""
    attention(kernels, Attention(32, 4, 128, 128**-0.5))
    experts(kernels, 2048, 768, Routing(8, "softmax", True, torch.empty(128)), Activation(), [1024])


def large_heads(kernels):
    """Gemma's two kinds, and DeepSeek's on one of eight ranks."""
    attention(kernels, Attention(8, 4, 256, 1 / 16, window=1024, softcap=50.0))
    attention(kernels, Attention(8, 1, 512, 1.0, chunk=8192))
    attention(kernels, Attention(16, 1, 576, 0.1, latent=512))


def families(kernels):
    """The other kernels, at the shapes of Qwen3.5, Nemotron-H, LFM2, gpt-oss, DeepSeek and MPNet."""
    trial = cases.Trial(kernels, kernels.dtype)
    plan = kernels.plan_states(StateBatch(np.arange(2), np.zeros(1, np.int64), np.zeros(1, np.int64)))
    for shape in (delta_net(16, 32, 128, 128), mamba(8, 128, 128, 64), short_convolution(2048)):
        layer, inputs, outputs = cases.random_recurrence(trial, shape)
        states = torch.empty(1, kernels.state_size(layer))
        kernels.recur(empty(kernels, 1, inputs), layer, states, plan, empty(kernels, 1, outputs))
    cases.activations(trial, 16, Activation("relu2", gated=False))
    cases.norms(trial, 2880)
    cases.activations(trial, 16, Activation("gelu", gated=False))
    cases.encoding(trial, Attention(12, 12, 64, 1 / 8, bidirectional=True, cached=False, biased=True))
    grouped = Routing(8, "sigmoid", True, torch.empty(32), torch.empty(32), groups=8, kept_groups=4)
    experts(kernels, 2880, 2880, grouped, Activation("swiglu_oai", alpha=1.702, limit=7), [16], biased=True)


SCHEMES = [Scheme("int4", 128, True), Scheme("fp8", 128), Scheme("int8"), Scheme("mxfp4", 32), Scheme("int4", 16)]


def quantized_product(kernels, scheme, tokens, gated, experts=0):
    """At the width of Qwen3-8B, or in MXFP4 at that of gpt-oss, which no deep tile divides."""
    size, activation = 2880 if scheme.kind == "mxfp4" else 4096, Activation() if gated else None
    matrix, rows = Quantized.random(scheme, (256, size), 1, torch.Generator()), empty(kernels, tokens, size)
    if experts:
        up = kernels.pack_experts([matrix] * experts, empty(kernels, experts, 256), activation)
        pairs, starts = (torch.empty(count, dtype=torch.int32) for count in (experts * tokens, experts + 1))
        multiply_experts(kernels.gpu, rows, None, up, pairs, starts, empty(kernels, len(pairs), up.outputs))
    else:
        weight = Weight(by_group(matrix), empty(kernels, 256), 128 if gated else 256, activation)
        (kernels.linear if gated else kernels.add_linear)(rows, weight, empty(kernels, tokens, weight.outputs))


def quantized(kernels):
    """Each kernel, scheme and height of tile once."""
    awq, blocks, rows, mxfp4, _ = SCHEMES
    for case in ((awq, 1, False), (blocks, 1024, True), (rows, 64, True), (mxfp4, 1024, True, 8), (awq, 2048, False)):
        quantized_product(kernels, *case)
    for scheme in (blocks, Scheme("fp8")):
        weight = kernels.pack(Quantized.random(scheme, (16, 12288), 1, torch.Generator()))
        if isinstance(weight, fp8.Fp8Weight):
            with mock.patch.object(fp8, "scaled_mm"):
                fp8.multiply(empty(kernels, 4, 12288), weight)


def all_quantized(kernels):
    """It takes minutes, so it is for whoever changes a tile."""
    for case in itertools.product(SCHEMES, (16, 64, 1024), (False, True), (0, 8)):
        quantized_product(kernels, *case)


def facts_of(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": binary.name,
        "registers": registers,
        "spilled": stack,
        "shared": binary.metadata.shared,
        "matrix_unit": "mma" in binary.asm["ptx"],
        "prefetches": "cp.async" in binary.asm["ptx"],
    }


def main(capability, groups):
    target = GPUTarget("cuda", capability, 32)
    absent = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(absent)
    run, seen = triton.JITFunction.run, set()

    def build(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        if binary.hash not in seen:
            seen.add(binary.hash)
            print(json.dumps({"group": group, **facts_of(binary)}), flush=True)

    triton.JITFunction.run = build
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    for group in groups:
        globals()[group](CudaKernels(torch.device("cpu"), dtype, GPUS[capability]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
