import pytest
import torch


@pytest.fixture
def kernels():
    """The kernels in bfloat16: on a real GPU, or in the strict interpreter with the tiles of an H100."""
    from .support import DEVICE, INTERPRETED

    # isort: split
    from rayform.kernels.cuda.backend import CudaKernels
    from rayform.kernels.cuda.tuning import Gpu

    from .strict import strict_interpreter

    if INTERPRETED:
        with strict_interpreter():
            yield CudaKernels(DEVICE, torch.bfloat16, Gpu(90, 132, 227 * 1024))
    else:
        yield CudaKernels(DEVICE, torch.bfloat16)
