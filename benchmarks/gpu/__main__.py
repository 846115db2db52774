"""Times the engine beside vLLM, transformers and the roofline, and checks every GPU kernel against its reference."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .contestants import time_rayform, time_transformers, time_vllm
from .isolation import Figures, OutOfTime, Task, run_alone
from .kernels import check_kernels, describe_machine
from .roofline import Roofline
from .workloads import MODELS, TINY, Load, Setting, loads, save_without_weights

TASKS: dict[str, Task] = {
    "rayform": time_rayform,
    "vllm": time_vllm,
    "kernels": check_kernels,
    "transformers": time_transformers,
}
SECONDS_TO_END = 15


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=TASKS, help="by default all, less vLLM if it is not installed")
    parser.add_argument("--requests", type=int, default=1024, help="for each load but that of long documents")
    parser.add_argument("--minutes", type=float, default=20, help="it ends within this time, whatever is left")
    parser.add_argument("--output", type=Path, default=Path("out/gpu.jsonl"), help="each figure is appended at once")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU; its times mean nothing")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + 60 * options.minutes - SECONDS_TO_END
    tasks = options.only or [name for name in TASKS if name != "vllm" or (find_spec(name) and not options.rehearse)]
    shapes = {"tiny": TINY} if options.rehearse else {name: MODELS[name] for name in options.models}
    device, own_loads = ("cpu", loads(4, shrink=16)) if options.rehearse else ("cuda", loads(options.requests))
    options.output.parent.mkdir(parents=True, exist_ok=True)

    def record(figures: Figures) -> None:
        with options.output.open("a") as file:
            print(json.dumps(figures), file=file)
        print(", ".join(f"{name} {value}" for name, value in figures.items()), flush=True)

    with tempfile.TemporaryDirectory() as root:
        [machine] = run_alone(describe_machine, Setting(root, device, "", own_loads), deadline)
        record(machine)
        if "error" in machine:
            return 1
        roof, passed = Roofline(**machine["roofline"]), True
        for task, model in in_order(tasks, list(shapes)):
            save_without_weights(shapes[model], folder := Path(root, model))
            setting = Setting(str(folder), device, machine["dtype"], own_loads)
            try:
                for figures in run_alone(TASKS[task], setting, deadline):
                    record({"task": task, "model": model} | with_rates(figures, own_loads, roof, shapes[model]))
                    passed &= "error" not in figures or task not in ("rayform", "kernels")
            except OutOfTime:
                record({"task": task, "model": model, "skipped": "out of time; raise --minutes"})
                passed &= task != "rayform"
    print(f"{'passed' if passed else 'FAILED'}; the figures are in {options.output}")
    return 0 if passed else 1


def in_order(tasks: list[str], models: list[str]) -> Iterator[tuple[str, str]]:
    """What matters most comes first: a race on one model, then rayform on the others. transformers gets just one."""
    first, *others = models
    turns = [("rayform", first), ("vllm", first), *((task, model) for task in ("rayform", "vllm") for model in others)]
    turns += [*(("kernels", model) for model in models), ("transformers", first)]
    return (turn for turn in turns if turn[0] in tasks)


def with_rates(figures: Figures, own_loads: list[Load], roof: Roofline, shape: dict[str, Any]) -> Figures:
    if "load" not in figures:
        return figures
    [load], seconds = [each for each in own_loads if each.name == figures["load"]], figures["seconds"]
    return figures | {
        "seconds": round(seconds, 3),
        "tokens_per_second": round(load.requests * load.answer / seconds),
        "times_roofline": round(seconds / roof.seconds(shape, load), 2),
    }


if __name__ == "__main__":
    sys.exit(main())
