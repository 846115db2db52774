"""The time of a job over one long text, and over ten times as much. It checks the chunks and the spans of both.

    python benchmarks/long_texts.py [--megabytes 1]

The model is one random layer with a real tokenizer, so that splitting, masks and merging are not lost behind it.
"""

import argparse
import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rayform import LLM, BatchJob

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
QUOTES = {"type": "array", "items": {"type": "string", "x-quote": True, "maxLength": 24}, "minItems": 2}
TASK = {
    "prompt": "{text}\nQuote some words.",
    "chunk_tokens": 1000,
    "chunk_overlap": 50,
    "sampling_params": {"max_tokens": 24, "structured_outputs": {"json": QUOTES, "finish_within_max_tokens": True}},
}
WORDS = ["the", "harbour", "ship", "left", "before", "morning", "Zoë", '"aye"', "back\\slash", "风很大", "🌧"]


def logbook(size: int, seed: int) -> str:
    """Of `size` bytes. Its numbers make most quotes unique, which is the slow case for a search."""
    draw, text = random.Random(seed), bytearray()
    while len(text) < size:
        words = draw.choices(WORDS, [9] * 6 + [1] * 5, k=draw.randint(4, 20))
        text += (f"Day {draw.randrange(10**6)}, {' '.join(words)}." + draw.choice("    \n") * 2).encode()
    return text[:size].decode(errors="ignore")


def save_model(folder: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SHAPE, vocab_size=49152, max_position_embeddings=2048, eos_token_id=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def run(llm: LLM, folder: Path, size: int) -> float:
    text, input, output = logbook(size, seed=size), folder / f"{size}.parquet", folder / f"{size}"
    pq.write_table(pa.table({"text": [text]}), input)
    started = time.perf_counter()
    BatchJob(model=folder / "model", input=input, output=output, **TASK).run(llm=llm, use_tqdm=False)
    seconds = time.perf_counter() - started
    [row] = pq.read_table(output).to_pylist()
    chunks, spans = row["chunks"], row["spans"]
    assert row["valid"], row["error"]
    assert (chunks[0]["start"], chunks[-1]["end"]) == (0, len(text))
    assert all(before["start"] < after["start"] <= before["end"] for before, after in pairwise(chunks))
    assert [text[span["start"] : span["end"]] for span in spans] == json.loads(row["generated_text"])
    print(f"{size:>12,} bytes: {len(chunks):,} chunks cover it, {len(spans):,} spans are right, {seconds:.1f} s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1)
    size = int(parser.parse_args().megabytes * 10**6)
    with tempfile.TemporaryDirectory() as name:
        save_model((folder := Path(name)) / "model")
        with LLM(str(folder / "model")) as llm:
            run(llm, folder, size // 20)  # It warms up.
            short, long = run(llm, folder, size), run(llm, folder, 10 * size)
    print(f"Ten times the text takes {long / short:.1f} times as long.")


if __name__ == "__main__":
    main()
