"""How fast `LLM.embed` is against sentence-transformers on one machine, and how close their embeddings are.

    pip install sentence-transformers
    python benchmarks/embeddings.py texts.parquet [--column text] [--model NAME] [--rows N] [--repeats 3]

Both get all cores and a warm-up, and cut a long text in the same place. sentence-transformers runs in float32 at each
of its batch sizes here, and its best time counts. The runs take turns, so a slow minute of the machine hits all alike.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow.parquet as pq
from sentence_transformers import SentenceTransformer

from rayform import LLM

BATCH_SIZES = (32, 128)
"""The default of sentence-transformers, and a larger one."""


def embed(llm: LLM, texts: list[str]) -> np.ndarray:
    outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs])


def race(runs: dict[str, Callable], texts: list[str], repeats: int) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Return each run's best time, and its embeddings at unit length."""
    seconds, vectors = dict.fromkeys(runs, np.inf), {}
    for run in runs.values():
        run(texts[:64])
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            found = run(texts)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
            vectors[name] = found / np.linalg.norm(found, axis=1, keepdims=True)
    return seconds, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--column", default="text")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    texts = pq.read_table(args.file, columns=[args.column]).column(0).drop_null().to_pylist()[: args.rows]
    peer = SentenceTransformer(args.model, device="cpu").float()
    peers = {f"batches of {size}": partial(peer.encode, batch_size=size) for size in BATCH_SIZES}
    for kind, quantization in (("float32", None), ("int8", "int8")):
        with LLM(args.model, device="cpu", dtype="float32", quantization=quantization) as llm:
            seconds, vectors = race({kind: partial(embed, llm), **peers}, texts, args.repeats)
        best = min(peers, key=seconds.get)
        cosines = (vectors[kind] * vectors[best]).sum(1)
        figures = {
            "rayform": kind,
            "rows_per_second": {name: round(len(texts) / each) for name, each in seconds.items()},
            "ratio": round(seconds[best] / seconds[kind], 2),
            "least_cosine": round(cosines.min(), 7),
            "mean_cosine": round(cosines.mean(), 7),
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
