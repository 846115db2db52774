"""The time of three questions about each passage, as a ratio to that of one.

    python benchmarks/steps.py qa.jsonl

Each line of the file has `messages`, of which the last is the passage. Both runs start with an empty prefix cache.
"""

import argparse
import json
import time
from pathlib import Path

import pyarrow as pa

from rayform import LLM

QUESTIONS = {"person": "Does it name a person?", "year": "Does it give a year?", "place": "Does it name a place?"}


def seconds(llm: LLM, passages: pa.Table, questions: dict[str, str]) -> float:
    steps = {name: {"prompt": "{text}\n" + question} for name, question in questions.items()}
    llm.reset_prefix_cache()
    start = time.perf_counter()
    answers = llm.map_table(
        passages, steps=steps, sampling_params={"structured_outputs": {"choice": ["yes", "no"]}}, use_tqdm=False
    )
    assert all(answers["valid"].to_pylist())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    lines = arguments.file.read_text().splitlines()
    passages = pa.table({"text": [json.loads(line)["messages"][-1]["content"] for line in lines]})
    with LLM(arguments.model) as llm:
        seconds(llm, passages[:4], QUESTIONS)
        one, three = (seconds(llm, passages, dict(list(QUESTIONS.items())[:count])) for count in (1, 3))
    print(f"{len(passages)} passages: one question {one:.1f} s, three {three:.1f} s, ratio {three / one:.2f}")


if __name__ == "__main__":
    main()
