import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rayform.actors.engine.images.tower_attention import TowerAttention
from rayform.kernels.cpu.backend import CpuKernels

pytestmark = pytest.mark.slow

SOME = torch.arange(300).expand(300, -1) < 250


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({}, True),
        ({"scale": 0.3, "attn_mask": torch.ones(300, 300, dtype=torch.bool)}, True),
        ({"attn_mask": torch.zeros(300, 300)}, True),
        ({"attn_mask": SOME}, False),
        ({"attn_mask": SOME.float().log()}, False),
        ({"is_causal": True}, False),
    ],
)
@pytest.mark.parametrize("head_size", [64, 72])
def test_it_gives_what_torch_gives(options, is_taken, head_size):
    parts = torch.randn(3, 2, 300, 3, head_size, generator=torch.Generator().manual_seed(0)).transpose(2, 3)
    expected = scaled_dot_product_attention(*parts, **options)
    with TowerAttention(CpuKernels(torch.float32, 1)):
        result = scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=0)
    assert torch.equal(result, expected) != is_taken
