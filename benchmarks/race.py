"""Time `LLM.chat` on rayform and on vLLM, one after the other, and print the ratios.

    python benchmarks/race.py --vllm-python PATH [--workloads FOLDER] [WORKLOAD...]

PATH is the Python of an environment that has vLLM and jsonschema. A timing covers templating, tokenizing, compiling
the constraints, generating and detokenizing. Start-up runs to the end of a warm-up, and is reported apart.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from typing import Any

import workloads

# The settings with which vLLM was fastest on a CPU.
VLLM_TUNING = {"block_size": 32, "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
RECORD = "record: "


def measure(engine: str, loads: dict[str, list[workloads.Row]]) -> None:
    library = importlib.import_module(engine)
    constraint = importlib.import_module(f"{engine}.sampling_params").StructuredOutputsParams

    def params(fields: dict[str, Any]) -> Any:
        if "structured_outputs" in fields:
            fields = fields | {"structured_outputs": constraint(**fields["structured_outputs"])}
        # vLLM's CPU build fails on seeded requests.
        return library.SamplingParams(**fields | ({"seed": None} if engine == "vllm" else {}))

    def chat(rows: list[workloads.Row]) -> list[str]:
        outputs = llm.chat([row["messages"] for row in rows], [params(row["params"]) for row in rows], use_tqdm=False)
        return [output.outputs[0].text for output in outputs]

    def record(name: str, start: float, rows: list[workloads.Row], texts: list[str]) -> None:
        seconds = round(time.perf_counter() - start, 2)
        print(RECORD + json.dumps({"workload": name, "seconds": seconds, **workloads.quality(rows, texts)}), flush=True)

    start = time.perf_counter()
    llm = library.LLM(workloads.MODEL, **workloads.ENGINE, **(VLLM_TUNING if engine == "vllm" else {}))
    chat(workloads.warm_up())
    record("start-up", start, [], [])
    for name, rows in loads.items():
        record(name, time.perf_counter(), rows, chat(rows))


def race(vllm_python: str) -> None:
    seconds: dict[str, list[float]] = {}
    for engine, python in (("vllm", vllm_python), ("rayform", sys.executable)):
        command = [python, __file__, *sys.argv[1:], "--only", engine]
        for line in subprocess.check_output(command, text=True).splitlines():
            if line.startswith(RECORD):
                record = json.loads(line.removeprefix(RECORD))
                seconds.setdefault(record["workload"], []).append(record["seconds"])
                print(engine, record, flush=True)
    ratios = {name: theirs / ours for name, (theirs, ours) in seconds.items()}
    ratios["geometric mean"] = statistics.geometric_mean(ratio for name, ratio in ratios.items() if name != "start-up")
    for name, ratio in ratios.items():
        print(f"{name:>16} {ratio:5.2f} times vLLM's speed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    parser.add_argument("--vllm-python", metavar="PATH")
    parser.add_argument("--only", choices=["rayform", "vllm"], help="time one engine, in this Python")
    arguments = parser.parse_args()
    if arguments.only:
        measure(arguments.only, workloads.load(arguments))
    elif arguments.vllm_python:
        race(arguments.vllm_python)
    else:
        parser.error("give --vllm-python or --only")
