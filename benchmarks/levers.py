"""Measures each engine optimization: the time with that one switched off, divided by the time with all of them on.

    python benchmarks/levers.py [--workloads FOLDER] [WORKLOAD...]

rayform has no switches for most of them, so they are patched out here.
"""

import argparse
import contextlib
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import bare
import workloads

from rayform.actors.engine.models import loader
from rayform.actors.engine.requests import tokenization
from rayform.actors.grammar import compiler
from rayform.actors.grammar.matcher import MatcherCursor
from rayform.actors.grammar.table import TableCursor
from rayform.kernels.cpu import attention
from rayform.kernels.cpu.backend import CpuKernels
from rayform.kernels.reference import Kernels

# For each lever: the engine arguments, and the attributes to replace, that switch it off.
LEVERS: dict[str, tuple[dict[str, Any], list[tuple[Any, str, Any]]]] = {
    "forced tokens": ({}, [(cursor, "forced_tokens", lambda self: []) for cursor in (TableCursor, MatcherCursor)]),
    "prefix cache": ({"enable_prefix_caching": False}, []),
    "shared visits in attention": ({}, [(attention, "RUN", 1)]),
    "fused, prepacked layers": ({}, [(loader, "family_of", lambda config: None)]),
    "logits only where allowed": ({}, [(CpuKernels, "masked_linear", Kernels.masked_linear)]),
    "sampling without a sort": ({}, [(CpuKernels, "sample", Kernels.sample)]),
    "speculation in small steps": ({}, [(CpuKernels, "free_tokens", 0)]),
    "mask tables": ({}, [(compiler, "_MAX_TABLE_STATES", 0)]),
    "tokenizing a turn once": ({}, [(tokenization, "CACHED_TURNS", 0)]),
}


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def times(loads: dict[str, list[workloads.Row]], arguments: dict[str, Any], patches: list[Any]) -> list[float]:
    with contextlib.ExitStack() as stack:
        for replacement in patches:
            stack.enter_context(patch.object(*replacement))
        engine = bare.start(**arguments)
        return [seconds(bare.chat, engine, rows) for rows in loads.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    loads = workloads.load(parser.parse_args())
    baseline = times(loads, {}, [])
    print("| switched off |", " | ".join(loads), "|")
    print("| nothing |", " | ".join(f"{time:.1f} s" for time in baseline), "|", flush=True)
    for name, switch in LEVERS.items():
        ratios = [off / on for off, on in zip(times(loads, *switch), baseline, strict=True)]
        print(f"| {name} |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
