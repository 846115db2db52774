"""The accuracy of a choice with each answer prefix, on Parquet files that have the columns `text` and `label`.

    python benchmarks/answer_prefix.py intents.parquet reviews.parquet --model HuggingFaceTB/SmolLM2-360M-Instruct

The labels are listed in the system message. Each prefix is a step, so a row's prompt is computed once for all of them.
"""

import argparse
import random
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayform import LLM
from rayform.jobs.steps.answer_prefix import CHOICE_PREFIX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prefixes", nargs="+", default=["", CHOICE_PREFIX])
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--examples", type=int, nargs="+", default=[0, 8], help="the numbers of few-shot examples")
    arguments = parser.parse_args()
    print(f"| {arguments.model} | examples | " + " | ".join(f"`{prefix}`" for prefix in arguments.prefixes) + " |")
    with LLM(arguments.model, quantization="int8", max_model_len=2048) as llm:
        for file in arguments.files:
            table = pq.read_table(file)
            drawn = table.take(random.Random(0).sample(range(len(table)), arguments.rows + max(arguments.examples)))
            rows, spare = drawn[: arguments.rows], drawn[arguments.rows :].rename_columns({"label": "answer"})
            labels = sorted(table["label"].unique().to_pylist())
            for count in arguments.examples:
                answers = llm.map_table(
                    rows,
                    steps={f"s{number}": {"answer_prefix": prefix} for number, prefix in enumerate(arguments.prefixes)},
                    system=f"Classify the text. Answer with one of these labels: {', '.join(labels)}",
                    prompt="Text: {text}",
                    examples=spare[:count].to_pylist() or None,
                    sampling_params={"structured_outputs": {"choice": labels}},
                    use_tqdm=False,
                )
                right = (pc.sum(pc.equal(answers[f"s{n}"], rows["label"])) for n in range(len(arguments.prefixes)))
                shares = " | ".join(f"{each.as_py() / len(rows):.3f}" for each in right)
                print(f"| {file.stem} | {count} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
