"""The CPU's paged attention against the torch reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rayform.kernels.batch import BLOCK_SIZE, NO_BLOCK, Batch
from rayform.kernels.cpu.backend import CpuKernels
from rayform.kernels.specs import Attention, Norm, Rotary

from .support import REFERENCE, arena, assert_close

pytestmark = pytest.mark.slow

POSITIONS = 4 * BLOCK_SIZE


def batch_of(chunks):
    """Each chunk is a block table, and then the arguments of its range of positions."""
    ranges = [np.arange(*span) for _, *span in chunks]
    tables = np.array([[*table, *[NO_BLOCK] * 3][:4] for table, *_ in chunks], np.int32)
    return Batch(np.concatenate(ranges), np.cumsum([0, *map(len, ranges)]), tables)


def shared_steps():
    return [
        batch_of([([3, 1, 5], 0, 2 * BLOCK_SIZE + 9), ([7], 0, 1)]),
        batch_of([([3, 1, 5], 137, 138), ([3, 1, 8], 133, 135), ([3, 1, 2, 6], 128, 200), ([7, 4], 1, 65)]),
        batch_of([([3, 1, 5], 138, 139), ([7, 4], 65, 66), ([3, 1, 2, 6], 200, 201)]),
    ]


def rows_for(layer, steps):
    width = (layer.heads + 2 * layer.kv_heads) * layer.head_size + 6
    return [torch.randn(len(step.positions), width) for step in steps]


def rotary_for(angles=0, norms=(None, None, None), scaled=False):
    """With a row for each position."""
    turns = torch.rand(POSITIONS, angles) * 6
    return Rotary(
        *(size and Norm(1 + torch.randn(size) / 8, 1e-6) for size in norms),
        torch.stack([turns.cos(), turns.sin()], dim=1) if angles else None,
        1 + torch.rand(POSITIONS) / 2 if scaled else None,
    )


def run_attention(kernels, layer, rotary, steps, inputs, sinks=None, stored_steps=None):
    """The steps after `stored_steps` only read the cache."""
    cache, outputs = arena(9, kernels.block_shape(layer), kernels.cache_dtype(layer)), []
    for index, (batch, qkv) in enumerate(zip(steps, inputs, strict=True)):
        plan, qkv, queries = kernels.plan(batch), qkv.clone(), layer.heads * layer.head_size
        tables = {name: getattr(rotary, name) for name in ("angles", "query_scales")}
        own = replace(rotary, **{name: table[batch.positions] for name, table in tables.items() if table is not None})
        outputs.append(torch.empty(len(qkv), layer.heads * layer.value_size, dtype=kernels.dtype))
        cache[8] = cache[5]
        if layer.latent:
            qkv, keys = qkv[:, :queries].clone(), qkv[:, queries : queries + layer.head_size]
            kernels.store_latent(qkv, keys, layer, own, cache, plan)
        elif stored_steps is not None and index >= stored_steps:
            qkv = qkv[:, :queries].clone()
            kernels.store(qkv, layer, own, None, plan)
        else:
            kernels.store(qkv, layer, own, cache, plan)
        kernels.attend(qkv, layer, cache, plan, outputs[-1], sinks)
    return torch.cat(outputs)


def assert_as_reference(tuned, layer, rotary, steps, **options):
    inputs = rows_for(layer, steps)
    actual, expected = (run_attention(each, layer, rotary, steps, inputs, **options) for each in (tuned, REFERENCE))
    assert_close(actual, expected, tuned.dtype)


@pytest.mark.parametrize(
    ("layer", "rotation", "has_sinks"),
    [
        (Attention(9, 3, 64, 0.125), {"angles": 32}, False),
        (Attention(2, 2, 8, 0.3), {}, False),
        (Attention(8, 1, 128, 0.09, window=70), {"angles": 64, "norms": (128, 128, None)}, False),
        (Attention(4, 2, 80, 0.2, window=5, softcap=3.0), {"angles": 20}, False),
        (Attention(4, 2, 16, 0.25, window=128), {"angles": 8}, True),
        (Attention(2, 1, 512, 0.04), {"angles": 64, "norms": (512, 512, 512)}, False),
        (Attention(4, 2, 24, 0.15, chunk=48), {"scaled": True}, False),
        (Attention(20, 1, 88, 0.1, latent=72), {"angles": 8, "norms": (None, 72, None)}, False),
    ],
)
def test_paged_attention_with_shared_blocks_chunks_and_decodes(tuned, layer, rotation, has_sinks):
    sinks = torch.tensor([-200, 0, 4, 200.0]) if has_sinks else None
    assert_as_reference(tuned, layer, rotary_for(**rotation), shared_steps(), sinks=sinks)


@pytest.mark.parametrize("layer", [Attention(9, 3, 64, 0.125), Attention(20, 1, 88, 0.1, latent=72)])
def test_a_narrow_cache_gives_the_bits_of_a_wide_one_that_holds_the_same_values(layer):
    steps = shared_steps()
    inputs = [rows.bfloat16().float() for rows in rows_for(layer, steps)]
    narrow, wide = (CpuKernels(torch.float32, 2, has_narrow_cache) for has_narrow_cache in (True, False))
    assert (narrow.cache_dtype(layer), wide.cache_dtype(layer)) == (torch.bfloat16, torch.float32)
    assert torch.equal(*(run_attention(each, layer, rotary_for(), steps, inputs) for each in (narrow, wide)))


@pytest.mark.parametrize("rule", [{"window": 40}, {"chunk": 96}])
def test_a_reader_of_another_cache_with_gaps_and_freed_blocks(tuned, rule):
    steps = [
        batch_of([([3, 1, 5, 2], 0, 231), ([7, 4], 0, 70)]),
        batch_of([([NO_BLOCK, 1, 5, 2], 105, 231, 25), ([7, 4], 2, 70, 67), ([NO_BLOCK, NO_BLOCK, 5, 2], 230, 231)]),
    ]
    rotary = rotary_for(8, (32, 32, 32))
    assert_as_reference(tuned, Attention(4, 2, 32, 0.2, **rule), rotary, steps, stored_steps=1)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_spans_that_see_forward(tuned, bidirectional):
    step = batch_of([([3, 1, 5], 0, 141), ([7], 0, 9)])
    step.last_visible = step.positions.copy()
    step.last_visible[50:135], step.last_visible[143:] = 134, 8
    assert_as_reference(tuned, Attention(4, 2, 32, 0.2, window=30, bidirectional=bidirectional), rotary_for(), [step])


@pytest.mark.parametrize(
    "layer", [Attention(6, 2, 64, 0.125), Attention(6, 2, 32, 0.2, window=21), Attention(6, 1, 40, 0.2, latent=32)]
)
def test_attention_has_the_same_bits_however_a_prompt_is_chunked(tuned, layer):
    steps, rotary = [batch_of([([1, 2, 3], 0, 150)])], rotary_for(4)
    (qkv,) = rows_for(layer, steps)
    whole = run_attention(tuned, layer, rotary, steps, [qkv])
    cuts = [(0, 1), (1, 70), (70, 71), (71, 150)]
    steps = [batch_of([([1, 2, 3], first, end)]) for first, end in cuts]
    assert torch.equal(run_attention(tuned, layer, rotary, steps, [qkv[first:end] for first, end in cuts]), whole)


def test_copies_of_bytes_happen_in_order(tuned):
    actual = torch.randint(256, (256,), dtype=torch.uint8)
    expected, copies = actual.clone(), [(0, 64, 48), (80, 208, 32)]
    tuned.copy_blocks(actual, copies)
    REFERENCE.copy_blocks(expected, copies)
    assert torch.equal(actual, expected)
