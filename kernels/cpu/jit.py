"""The numba decorators that compile the CPU kernels, and the host CPU's features."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

Function = TypeVar("Function", bound=Callable[..., Any])
Array = Any
"""A C-contiguous NumPy array. One of uint16 holds bfloat16."""

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
HAS_FLOAT16 = "+f16c" in _FEATURES or "+neon" in _FEATURES
HAS_MATRIX_UNIT = "+amx-bf16" in _FEATURES

# numba notices a change only in a kernel's own file, not in the files that it calls into.
_FOLDER = Path(__file__).parent
_SOURCES = sorted([*_FOLDER.glob("*.py"), _FOLDER.parent / "batch.py", _FOLDER.parent / "noise.py"])
_VERSION = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:12]


def helper(function: Function) -> Function:
    """Compile an inlined function that only kernels call. It skips reference counting, which threads contend for."""
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def kernel(*, parallel: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that compiles a kernel for Python to call. It is cached on disk and runs without the GIL."""

    def compile_lazily(function: Function) -> Function:
        function.__qualname__ += f"_{_VERSION}"  # It names the cache's files.
        options = {"nogil": True, "cache": True, "no_cfunc_wrapper": True}
        return cast(Function, numba.njit(error_model="numpy", parallel=parallel, **options)(function))

    return compile_lazily
