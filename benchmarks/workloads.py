"""Rows to time: made up here, or read from a folder of JSON Lines files.

A row has `messages`, `params` (the fields of SamplingParams) and, optionally, `gold`: the right text or JSON object.
"""

import argparse
import json
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = {"dtype": "bfloat16", "max_model_len": 2048}

THINGS = ["kettle", "lamp", "chair", "rug", "clock", "mirror", "desk", "fan", "radio", "toaster", "shelf", "vase"]
COLOURS = ["red", "green", "blue", "black", "white", "yellow"]
PROBLEMS = ["arrived broken", "never came", "has the wrong colour", "was charged twice", "lacks a part", "is too small"]
ORDER = {
    "type": "object",
    "properties": {
        "item": {"type": "string", "maxLength": 40},
        "colour": {"enum": COLOURS},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
        "gift_wrapped": {"type": "boolean"},
    },
    "required": ["item", "colour", "quantity", "gift_wrapped"],
    "additionalProperties": False,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--workloads", type=Path, metavar="FOLDER", help="NAME.jsonl files, instead of made-up rows")


def load(arguments: argparse.Namespace) -> dict[str, list[Row]]:
    if arguments.workloads is None:
        workloads = {name: list(make(random.Random(0), count)) for name, (make, count) in MADE_UP.items()}
    else:
        files = sorted(arguments.workloads.glob("*.jsonl"))
        texts = {file.stem: file.read_text(encoding="utf-8-sig") for file in files}
        workloads = {
            name: [json.loads(line) for line in text.split("\n") if line.strip()] for name, text in texts.items()
        }
    return {name: workloads[name] for name in arguments.names or workloads}


def quality(rows: list[Row], texts: list[str]) -> dict[str, Any]:
    """How many answers meet their constraint, by a validator that is not rayform's, and the share of right fields."""
    import jsonschema

    valid, marks = 0, []
    for row, text in zip(rows, texts, strict=True):
        constraint, gold = row["params"].get("structured_outputs", {}), row.get("gold")
        try:
            value = json.loads(text) if "json" in constraint else text
        except ValueError:
            value = None
        else:
            valid += jsonschema.Draft202012Validator(
                constraint.get("json", {"enum": constraint.get("choice", [text])})
            ).is_valid(value)
        if isinstance(gold, dict):
            marks.append(statistics.mean(isinstance(value, dict) and value.get(key) == gold[key] for key in gold))
        elif gold is not None:
            marks.append(value == gold)
    return {"valid": valid, "accuracy": round(statistics.mean(marks), 3) if marks else None}


def warm_up() -> list[Row]:
    """It shares no prompt and no constraint with a workload."""
    flag = {"type": "object", "properties": {"even": {"type": "boolean"}}, "required": ["even"]}
    kinds = [{"structured_outputs": {"choice": ["up", "down"]}}, {"structured_outputs": {"json": flag}}, {"top_p": 0.9}]
    return [_row("Warm up.", str(number), {"max_tokens": 8, **kind}) for number, kind in enumerate(4 * kinds)]


def extract(rng: random.Random, count: int) -> Iterator[Row]:
    def order() -> tuple[str, dict[str, Any]]:
        item, colour, quantity, wrapped = (
            rng.choice(THINGS),
            rng.choice(COLOURS),
            rng.randint(2, 99),
            rng.random() < 0.5,
        )
        text = f"Order {rng.randrange(10**5)}: please send {quantity} of the {colour} {item}, "
        text += "wrapped as a gift." if wrapped else "with no gift wrapping."
        return text, {"item": item, "colour": colour, "quantity": quantity, "gift_wrapped": wrapped}

    shots = "".join(f"\n\n{text}\n{json.dumps(gold)}" for text, gold in (order() for _ in range(6)))
    params = {"temperature": 0, "max_tokens": 100, "structured_outputs": {"json": ORDER}}
    for _ in range(count):
        text, gold = order()
        yield _row(f"Extract the order as JSON.{shots}", text, params) | {"gold": gold}


def classify(rng: random.Random, count: int) -> Iterator[Row]:
    labels = {(thing, problem): f"{thing}_{problem}".replace(" ", "_") for thing in THINGS for problem in PROBLEMS}
    params = {"temperature": 0, "max_tokens": 32, "structured_outputs": {"choice": list(labels.values())}}
    for _ in range(count):
        thing, problem = rng.choice(list(labels))
        text = f"Order {rng.randrange(10**5)}: my {thing} {problem}."
        yield _row(f"Name the complaint, as one of: {', '.join(labels.values())}", text, params) | {
            "gold": labels[thing, problem]
        }


def freeform(rng: random.Random, count: int) -> Iterator[Row]:
    for seed in range(count):
        stock, sold, thing = rng.randint(50, 99), rng.randint(2, 9), rng.choice(THINGS)
        text = f"A shop has {stock} of one {thing} and sells {sold} a day. How many are left after five days?"
        params = {"temperature": 0.8, "top_p": 0.95, "max_tokens": 128, "ignore_eos": True, "seed": seed}
        yield _row("Solve the problem step by step.", text, params)


def schemas(rng: random.Random, count: int) -> Iterator[Row]:
    kinds = [{"type": "integer"}, {"type": "boolean"}, {"type": "string", "maxLength": 20}, {"enum": COLOURS}]
    for _ in range(count):
        properties = {name: rng.choice(kinds) for name in rng.sample(THINGS, rng.randint(3, 7))}
        schema = {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }
        params = {"temperature": 0, "max_tokens": 160, "structured_outputs": {"json": schema}}
        yield _row("Write a JSON value for the schema.", json.dumps(schema), params)


MADE_UP = {"extract": (extract, 256), "classify": (classify, 512), "freeform": (freeform, 64), "schemas": (schemas, 64)}


def _row(system: str, user: str, params: dict[str, Any]) -> Row:
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": user}], "params": params}
