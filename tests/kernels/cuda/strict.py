"""Makes Triton's interpreter more like a GPU, so that it exposes faults that it would otherwise forgive."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.nn.functional import ScalingType
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The interpreter keeps these types as integers, rounds them wrongly, and multiplies the integers in a product.
NARROW_TYPES = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def values_of(handle):
    if handle.dtype.scalar not in NARROW_TYPES:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(NARROW_TYPES[handle.dtype.scalar][0]).float().numpy()


def cast(builder, source, target, rounding=None):
    values, target = values_of(source), target.scalar
    if target not in NARROW_TYPES:
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target)
    narrow, bits = NARROW_TYPES[target]
    return TensorHandle(torch.from_numpy(np.array(values, np.float32)).to(narrow).view(bits).numpy(), target)


def dot(builder, left, right, total, *options):
    product = values_of(left).astype(np.float32) @ values_of(right).astype(np.float32)
    return TensorHandle(product + total.data, total.dtype.scalar)


def scaled_product(left, right, left_scales, left_recipe, right_scales, right_recipe, output_dtype):
    """Stand in for `scaled_mm`, which has no blocks on a CPU. The scales are read from memory as cuBLAS reads them."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert left.is_contiguous() and right.T.is_contiguous() and rows % 4 == depth % 16 == columns % 16 == 0
    assert left_scales.dtype == right_scales.dtype == torch.float32

    def spread(scales, recipe, count):
        shape, strides = {
            ScalingType.RowWise: ((count, 1), (1, 1)),
            ScalingType.BlockWise1x128: ((count, depth // 128), (1, count)),
            ScalingType.BlockWise128x128: ((count // 128, depth // 128), (-(-depth // 512) * 4, 1)),
        }[recipe]
        read = scales.as_strided(shape, strides)
        return read.repeat_interleave(count // shape[0], 0).repeat_interleave(depth // shape[1], 1)

    left = left.float() * spread(left_scales, left_recipe, rows)
    return (left @ (right.float() * spread(right_scales, right_recipe, columns).T)).to(output_dtype)


@contextmanager
def strict_interpreter():
    """Compute in true bfloat16 and FP8, run programs in reverse order, and put NaN in new buffers and masked lanes."""
    load, set_program = InterpreterBuilder.create_masked_load, InterpreterBuilder.set_grid_idx

    def load_with_nan(builder, pointers, mask, other, *options):
        if other is None:
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            all_ones = np.full(pointers.data.shape, -1, f"i{dtype.itemsize}").view(dtype)
            other = TensorHandle(all_ones, pointers.get_element_ty())
        return load(builder, pointers, mask, other, *options)

    def set_opposite_program(builder, *ids):
        set_program(builder, *(count - 1 - own for count, own in zip(builder.grid_dim, ids, strict=True)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "cast_impl", cast)
        patch.setattr(InterpreterBuilder, "create_fp_to_fp", cast)
        patch.setattr(InterpreterBuilder, "create_dot", dot)
        patch.setattr(InterpreterBuilder, "create_masked_load", load_with_nan)
        patch.setattr(InterpreterBuilder, "set_grid_idx", set_opposite_program)
        patch.setattr("rayform.kernels.cuda.fp8.scaled_mm", scaled_product)
        # With this, `torch.empty` gives NaN or the largest integer. The public function imports all of Inductor.
        torch._C._set_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(False)
