"""What the tests of the CPU kernels share."""

import pytest
import torch

from rayform.kernels.reference import Kernels

REFERENCE = Kernels(torch.device("cpu"), torch.float32)

needs_onednn = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 on this CPU"
)


def noise(tuned, *shape):
    """Values that the tuned type holds exactly, so that both sides start from the same numbers."""
    return torch.randn(*shape).to(tuned.dtype)


def assert_close(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def arena(count, shape, dtype):
    """[count, *shape] of NaN, with gaps between the items."""
    size = torch.Size(shape).numel()
    return torch.full((count, size + 40), torch.nan, dtype=dtype)[:, 8 : 8 + size].unflatten(1, shape)
