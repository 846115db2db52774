"""What Ray, masks, more rows and a busy machine cost. Each figure is a ratio of two runs, which take turns.

python benchmarks/overheads.py [--workloads FOLDER] [WORKLOAD...]
"""

import argparse
import random
import statistics
import subprocess
import sys
from pathlib import Path

import bare
import workloads
from levers import seconds

from rayform import LLM, SamplingParams
from rayform.actors.engine.engine import Engine

ROUNDS = 3
# These allow nearly every token and force none, so that a constrained batch does all that a free one does.
CONSTRAINTS = {"a table": {"regex": "[^~]*~{999}"}, "a matcher": {"grammar": 'start: "~" start "~" | /[^~]*~{999}/'}}


def chat(llm: LLM, rows: list[workloads.Row]) -> None:
    llm.chat([row["messages"] for row in rows], [SamplingParams(**row["params"]) for row in rows], use_tqdm=False)


def uncached(rows: list[workloads.Row], label: object) -> list[workloads.Row]:
    """The rows behind a new first word, so that no round finds the last one's prompts in the cache."""
    return [
        row
        | {
            "messages": [
                row["messages"][0] | {"content": f"{label}. {row['messages'][0]['content']}"},
                *row["messages"][1:],
            ]
        }
        for row in rows
    ]


def cost_of_ray(llm: LLM, engine: Engine, loads: dict[str, list[workloads.Row]]) -> None:
    for name, rows in loads.items():
        rounds = [uncached(rows, number) for number in range(ROUNDS)]
        ratios = [seconds(chat, llm, rows) / seconds(bare.chat, engine, rows) for rows in rounds]
        print(f"{name}: through Ray takes {statistics.median(ratios):.3f} times the bare engine's time", flush=True)


def cost_of_masks(engine: Engine) -> None:
    def per_sampled_token(label: object, extra: dict[str, object]) -> float:
        rows = [row | {"params": row["params"] | extra} for row in workloads.freeform(random.Random(0), 64)]
        before = engine.counts.generated_tokens - engine.counts.forced_tokens
        elapsed = seconds(bare.chat, engine, uncached(rows, label))
        return elapsed / (engine.counts.generated_tokens - engine.counts.forced_tokens - before)

    for name, constraint in CONSTRAINTS.items():
        ratios = [
            per_sampled_token(f"{name} {number}", {"structured_outputs": constraint})
            / per_sampled_token(f"{number} {name}", {})
            for number in range(ROUNDS)
        ]
        print(f"a token sampled under {name} takes {statistics.median(ratios):.3f} times a free one's time", flush=True)


def cost_of_rows(llm: LLM) -> None:
    rows = list(workloads.extract(random.Random(1), 11 * 256))
    status = Path(f"/proc/{llm.stats().replicas[0].pid}/status")
    figures = []
    for part in (rows[:256], rows[256:]):
        elapsed = seconds(chat, llm, part)
        peak = next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM"))
        figures.append(elapsed)
        print(f"{len(part)} rows: {elapsed:.1f} s, and the worker's memory has peaked at {peak / 2**20:.2f} GiB")
    print(f"ten times the rows take {figures[1] / figures[0]:.1f} times as long", flush=True)


def cost_of_a_neighbour(llm: LLM) -> None:
    def beside_a_busy_process(rows: list[workloads.Row]) -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return seconds(chat, llm, rows)
            finally:
                neighbour.kill()

    for count in (1, 32):
        rows = list(workloads.freeform(random.Random(2), count))
        ratios = [
            beside_a_busy_process(uncached(rows, f"busy {number}")) / seconds(chat, llm, uncached(rows, number))
            for number in range(ROUNDS)
        ]
        print(f"{count} row(s) beside a busy process take {statistics.median(ratios):.1f} times as long", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    loads = workloads.load(parser.parse_args())
    engine = bare.start()
    cost_of_masks(engine)
    with LLM(workloads.MODEL, **workloads.ENGINE) as llm:
        chat(llm, workloads.warm_up())
        cost_of_rows(llm)
        cost_of_a_neighbour(llm)
        cost_of_ray(llm, engine, loads)


if __name__ == "__main__":
    main()
