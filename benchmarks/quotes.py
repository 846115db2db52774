"""The accuracy and cost of quotes: one workload through `LLM.chat`, with some fields free and then as quotes.

    python benchmarks/quotes.py
    python benchmarks/quotes.py --workloads FOLDER extract --field name --field near --source 'Text: (.*)\\nJSON:'

The first form makes up receipts. Their date and total run as free fields, as plain quotes and as typed quotes.
Each run has an engine of its own, so that none finds the other's prompts in its cache.
"""

import argparse
import copy
import datetime
import json
import random
import re
import time
from typing import Any

import workloads

from rayform import LLM, CompletionOutput, SamplingParams

RECEIPT = {
    "type": "object",
    "properties": {"date": {"type": "string", "format": "date"}, "total": {"type": "number"}},
    "required": ["date", "total"],
}


def receipt(rng: random.Random) -> workloads.Row:
    day = datetime.date(2030, 1, 1) + datetime.timedelta(rng.randrange(1000))
    cents = {thing: rng.randrange(100, 90_000) for thing in rng.sample(workloads.THINGS, 4)}
    lines = [f"{thing} {price / 100:,.2f}" for thing, price in (cents | {"Total": sum(cents.values())}).items()]
    text = "\n".join([f"Date: {day:{rng.choice(['%d/%m/%Y', '%d %b %Y'])}}", *lines])
    return {
        "messages": [{"role": "user", "content": f"{text}\n\nGive the date and the total as JSON."}],
        "params": {"temperature": 0, "max_tokens": 40, "structured_outputs": {"json": RECEIPT}},
        "gold": {"date": day.isoformat(), "total": sum(cents.values()) / 100},
    }


def with_quotes(row: workloads.Row, fields: list[str], source: str, locale: str | None) -> workloads.Row:
    """Make the fields quotes. With a locale, dates and numbers keep their types; without one, they become text."""
    row = copy.deepcopy(row)
    constraint = row["params"]["structured_outputs"]
    constraint |= {"source": source, "locale": locale}
    properties = constraint["json"]["properties"]
    for field in fields:
        as_text = is_typed(properties[field]) and not locale
        properties[field] = ({"type": "string", "maxLength": 20} if as_text else properties[field]) | {"x-quote": True}
    return row


def is_typed(schema: dict[str, Any]) -> bool:
    return schema.get("format") == "date" or schema.get("type") in ("number", "integer")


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
        spanned = {span.path[1:]: source[span.start : span.end] for span in answer.spans or ()}
        for field in fields if answer.valid else ():
            written = json.loads(answer.text)[field]
            right[field] += answer.parsed[field] == row["gold"][field]
            invented += written is not None and str(written) not in source
            misplaced += answer.spans is not None and spanned.get(field) != written
    accuracy = {field: round(count / len(rows), 3) for field, count in right.items()}
    counts = {"valid": sum(bool(answer.valid) for answer in answers), "invented": invented}
    tokens = sum(len(answer.token_ids) for answer in answers)
    return counts | {"unlike their span": misplaced, "tokens": tokens, "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    parser.add_argument("--field", action="append", help="a field to quote; default: date and total")
    parser.add_argument("--source", default="(.*)", metavar="REGEX", help="its group is the source in the last message")
    parser.add_argument("--receipts", type=int, default=256, help="how many to make up, if no workload is named")
    parser.add_argument("--locale", default="en_GB")
    parser.add_argument("--dtype", default=workloads.ENGINE["dtype"])
    arguments = parser.parse_args()
    fields, rng = arguments.field or ["date", "total"], random.Random(0)
    made_up = {"receipts": [receipt(rng) for _ in range(arguments.receipts)]}
    for name, rows in (workloads.load(arguments) if arguments.names else made_up).items():
        sources = [re.search(arguments.source, row["messages"][-1]["content"], re.DOTALL)[1] for row in rows]
        properties = rows[0]["params"]["structured_outputs"]["json"]["properties"]
        locales: dict[str, str | None] = {"quotes": None}
        if any(is_typed(properties[field]) for field in fields):
            locales["typed quotes"] = arguments.locale
        variants = {"free": rows} | {
            label: [with_quotes(row, fields, source, locale) for row, source in zip(rows, sources, strict=True)]
            for label, locale in locales.items()
        }
        for label, variant in variants.items():
            answers, seconds = run(variant, arguments.dtype)
            print(f"{name}, {label}: {seconds:.1f} s, {figures(rows, sources, answers, fields)}", flush=True)


if __name__ == "__main__":
    main()
