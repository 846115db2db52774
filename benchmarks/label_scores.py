"""The time of scoring many labels as a ratio to that of choosing one, and the scores' distance from the exact ones.

    python benchmarks/label_scores.py classify.jsonl

Each line of the file has `messages`, and `params` with a choice. Each run starts with an empty prefix cache.
"""

import argparse
import json
import time
from pathlib import Path

from rayform import LLM, SamplingParams

MODES = {"choose": {}, "score": {"score_choices": True}, "exact": {"score_choices": True, "exact_scores": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=128)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_text().splitlines()][: arguments.rows]
    chats, seconds, answers = [row["messages"] for row in rows], {}, {}
    labels = rows[0]["params"]["structured_outputs"]["choice"]
    with LLM(arguments.model, max_model_len=2048) as llm:
        for mode, options in MODES.items():
            params = SamplingParams(temperature=0, max_tokens=32, structured_outputs={"choice": labels} | options)
            llm.chat(chats[:1], params, use_tqdm=False)
            llm.reset_prefix_cache()
            start = time.perf_counter()
            answers[mode] = [output.outputs[0] for output in llm.chat(chats, params, use_tqdm=False)]
            seconds[mode] = time.perf_counter() - start
            print(f"{mode}: {seconds[mode]:.1f} s, {seconds[mode] / seconds['choose']:.1f} times choosing", flush=True)
    pairs = list(zip(answers["score"], answers["exact"], strict=True))
    distance = max(sum(abs(p - b.probabilities[k]) for k, p in a.probabilities.items()) / 2 for a, b in pairs)
    print(f"largest total variation distance {distance:.4f}; labels changed: {sum(a.text != b.text for a, b in pairs)}")


if __name__ == "__main__":
    main()
