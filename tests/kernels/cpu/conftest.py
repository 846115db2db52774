import pytest
import torch

from rayform.kernels.cpu.backend import CpuKernels


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def tuned(request):
    torch.manual_seed(0)
    return CpuKernels(request.param, threads=2)
