"""Builds the kernels for a GPU that is not there, with the arguments that the backend really passes.

    python -m tests.kernels.cuda.compile_only 90

It prints a line of JSON for each binary. It needs a process without TRITON_INTERPRET.
"""

import functools
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rayform.kernels.cuda import check
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.reference import Attention

QWEN3 = check.Shapes(Attention(32, 8, 128, 128**-0.5), 4096, 151936, experts=8, experts_per_token=8)
GEMMA2 = replace(QWEN3, attention=Attention(2, 1, 256, 1 / 16, window=4096, softcap=50.0))


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    absent = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(absent)
    run = triton.JITFunction.run

    def build(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        matrix_unit = "mma" in binary.asm["ptx"]
        facts = {"bytes": len(binary.asm["cubin"]), "shared": binary.metadata.shared, "matrix_unit": matrix_unit}
        print(json.dumps({"name": binary.name, "dtype": str(arguments[0].dtype), **facts}))

    triton.JITFunction.run = build
    unrotated = functools.partial(check.attention, angles=0)
    for cases, shapes, dtype in (
        (check.cases(QWEN3), QWEN3, torch.bfloat16),
        ([unrotated], GEMMA2, torch.float16),
        ([check.attention], replace(QWEN3, attention=Attention(3, 1, 24, 0.2)), torch.float32),
    ):
        for case in cases:
            case(check.Trial(CudaKernels(torch.device("cpu"), dtype), shapes, dtype))


if __name__ == "__main__":
    main(int(sys.argv[1]))
