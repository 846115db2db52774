"""The governing law of contracts, over chunks: how often each way of merging is right, and what it costs.

    python benchmarks/contracts.py contracts.parquet

The file has the columns `text` and `governing_law`. An answer is right if it holds the gold value, apart from case.
"""

import argparse
import json

import pyarrow.parquet as pq

from rayform import LLM

LAW = {"type": ["string", "null"], "x-quote": True, "maxLength": 40}
PROMPT = "{text}\n\nWhich state's or country's law governs this agreement? Answer as JSON."


def is_right(answer: str | None, gold: str) -> bool:
    return " ".join(gold.replace("_", " ").casefold().split()) in " ".join((answer or "").casefold().split())


def step(law: dict[str, object]) -> dict[str, object]:
    schema = {"type": "object", "properties": {"governing_law": law}, "required": ["governing_law"]}
    return {"sampling_params": {"max_tokens": 48, "structured_outputs": {"json": schema}}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--chunk-tokens", type=int, default=500)
    arguments = parser.parse_args()
    table, steps = pq.read_table(arguments.file), {"asked_again": step(LAW), "first": step(LAW | {"x-merge": "first"})}
    with LLM(arguments.model, quantization="int8", max_model_len=2048) as llm:
        rows = llm.map_table(table, steps=steps, prompt=PROMPT, chunk_tokens=arguments.chunk_tokens).to_pylist()
    for row in rows:
        candidates = [each["candidates"] for each in row["asked_again_info"]["conflicts"]]
        print(json.dumps([row["governing_law"], row["asked_again"], *candidates], ensure_ascii=False))
    for name in steps:
        right = sum(is_right((row[name] or {}).get("governing_law"), row["governing_law"]) for row in rows)
        tokens = sum(row[f"{name}_info"][key] for row in rows for key in ("num_input_tokens", "num_generated_tokens"))
        print(f"{name}: {right} of {len(rows)} are right, for {tokens:,} tokens")


if __name__ == "__main__":
    main()
