"""The accuracy of a choice without and with calibration, on Parquet files that have the columns `text` and `label`.

    python benchmarks/calibration.py reviews.parquet domains.parquet --model HuggingFaceTB/SmolLM2-360M-Instruct

The labels are listed in the system message, as in answer_prefix.py, which draws the same rows.
"""

import argparse
import random
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayform import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    with LLM(arguments.model, quantization="int8", max_model_len=2048) as llm:
        for file in arguments.files:
            table = pq.read_table(file)
            rows = table.take(random.Random(0).sample(range(len(table)), arguments.rows))
            labels = sorted(table["label"].unique().to_pylist())
            answers = llm.map_table(
                rows,
                steps={"plain": {}, "calibrated": {"calibrate": True}},
                system=f"Classify the text. Answer with one of these labels: {', '.join(labels)}",
                prompt="Text: {text}",
                sampling_params={"structured_outputs": {"choice": labels, "score_choices": True}},
                use_tqdm=False,
            )
            shares = (pc.mean(pc.equal(answers[step], rows["label"])).as_py() for step in ("plain", "calibrated"))
            print(f"{file.stem}: {' -> '.join(f'{share:.3f}' for share in shares)}", flush=True)


if __name__ == "__main__":
    main()
