"""What quotes give and cost: one workload through `LLM.chat`, with some string fields free and then as quotes.

    python benchmarks/quotes.py [--workloads FOLDER --field name --field near --source 'Text: (.*)\\nJSON:']

Each run has an engine of its own, so that none finds the other's prompts in its cache.
"""

import argparse
import copy
import re
import time
from typing import Any

import workloads

from rayform import LLM, CompletionOutput, SamplingParams


def with_quotes(row: workloads.Row, fields: list[str], source: str) -> workloads.Row:
    row = copy.deepcopy(row)
    constraint = row["params"]["structured_outputs"]
    constraint["source"] = source
    for field in fields:
        constraint["json"]["properties"][field]["x-quote"] = True
    return row


def chat(llm: LLM, rows: list[workloads.Row]) -> list[CompletionOutput]:
    params = [SamplingParams(**row["params"]) for row in rows]
    return [output.outputs[0] for output in llm.chat([row["messages"] for row in rows], params, use_tqdm=False)]


def run(rows: list[workloads.Row], dtype: str) -> tuple[list[CompletionOutput], float]:
    with LLM(workloads.MODEL, **workloads.ENGINE | {"dtype": dtype}) as llm:
        chat(llm, workloads.warm_up())
        start = time.perf_counter()
        return chat(llm, rows), time.perf_counter() - start


def figures(
    rows: list[workloads.Row], sources: list[str], answers: list[CompletionOutput], fields: list[str]
) -> dict[str, Any]:
    right, invented, misplaced = dict.fromkeys(fields, 0), 0, 0
    for row, source, answer in zip(rows, sources, answers, strict=True):
        values = {field: answer.parsed[field] for field in fields} if answer.valid else {}
        spanned = {span.path[1:]: source[span.start : span.end] for span in answer.spans or ()}
        for field, value in values.items():
            right[field] += value == row["gold"][field]
            invented += value is not None and value not in source
            misplaced += answer.spans is not None and spanned.get(field) != value
    accuracy = {field: round(count / len(rows), 3) for field, count in right.items()}
    counts = {"valid": sum(bool(answer.valid) for answer in answers), "invented": invented}
    return counts | {"unlike their span": misplaced, "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    parser.add_argument("--field", action="append", help="a field to quote; default: item")
    parser.add_argument("--source", default="(.*)", metavar="REGEX", help="its group is the source in the last message")
    parser.add_argument("--dtype", default=workloads.ENGINE["dtype"])
    parser.set_defaults(names=["extract"])
    arguments = parser.parse_args()
    fields = arguments.field or ["item"]
    for name, rows in workloads.load(arguments).items():
        sources = [re.search(arguments.source, row["messages"][-1]["content"], re.DOTALL)[1] for row in rows]
        quoted = [with_quotes(row, fields, source) for row, source in zip(rows, sources, strict=True)]
        times = []
        for label, variant in {"free": rows, "quotes": quoted}.items():
            answers, seconds = run(variant, arguments.dtype)
            times.append(seconds)
            print(f"{name}, {label}: {seconds:.1f} s, {figures(rows, sources, answers, fields)}", flush=True)
        print(f"{name}: quotes take {times[1] / times[0]:.2f} times as long")


if __name__ == "__main__":
    main()
