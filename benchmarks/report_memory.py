"""The peak memory of `rayform report` and `rayform export` as the output grows.

    python benchmarks/report_memory.py [ROWS...]

"labels" has 77 scored labels, and "objects" has a name and an array that differ in every row.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SHARD_ROWS = 10_000
LABELS = [f"label_{number}" for number in range(77)]
CONSTRAINTS = {"labels": {"choice": LABELS, "score_choices": True}, "objects": {"json": {"type": "object"}}}
COMMANDS = [
    ("labels", "report {out} --gold-column gold --against {out}"),
    ("objects", "report {out} --gold-column gold --against {out}"),
    ("objects", "export {out} {out}.csv"),
    ("objects", "export {out} {out}.xlsx --columns text,parsed"),
]


def shard(kind: str, rows: range) -> pa.Table:
    generator, count = np.random.default_rng(rows.start), len(rows)
    if kind == "labels":
        scores = generator.dirichlet([0.05] * len(LABELS), count)
        texts = parsed = np.array(LABELS)[scores.argmax(1)]
        gold = np.where(generator.random(count) < 0.7, parsed, generator.choice(LABELS, count))
        offsets = np.arange(count + 1, dtype=np.int32) * len(LABELS)
        probabilities = pa.MapArray.from_arrays(offsets, pa.array(LABELS * count), scores.ravel())
        extra = {"probabilities": probabilities, "confidence": scores.max(1)}
    else:
        parsed = [{"name": f"name {row}", "tags": [f"tag {row}", "common"]} for row in rows]
        gold = [each | {"name": "other"} if row % 3 else each for row, each in zip(rows, parsed, strict=True)]
        texts, extra = list(map(json.dumps, parsed)), {}
    constant = {"valid": True, "finish_reason": "stop", "num_input_tokens": 50, "num_generated_tokens": 5}
    return pa.table(
        {"text": [generator.bytes(100).hex() for _ in rows], "gold": gold, "row_index": rows}
        | {"sample_index": [0] * count, "generated_text": texts, "parsed": parsed, "error": pa.nulls(count, "string")}
        | {name: [value] * count for name, value in constant.items()}
        | extra
    )


def write_output(folder: Path, kind: str, rows: int) -> None:
    folder.mkdir()
    for number, start in enumerate(range(0, rows, SHARD_ROWS)):
        table = shard(kind, range(start, min(rows, start + SHARD_ROWS)))
        pq.write_table(table, folder / f"part-{number:06}.parquet", write_page_checksum=True)
    task = {"prompt": "{text}", "sampling_params": {"structured_outputs": CONSTRAINTS[kind]}}
    manifest = {"format": 2, "model": "none", "engine": {}, "task": task, "limit": None, "shard_rows": SHARD_ROWS}
    manifest |= {"id": "0", "started_at": "2031-01-01T00:00:00+00:00"}
    manifest["input"] = [{"name": "in.parquet", "bytes": 0, "rows": rows, "tail_sha256": ""}]
    (folder / "_manifest.json").write_text(json.dumps(manifest))
    (folder / "_SUCCESS").touch()


def peak_megabytes(command: str) -> float:
    # A child's peak starts at its parent's size, so a small process in between reports it.
    script = "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
    script += "_, status, usage = os.wait4(child.pid, 0); print(usage.ru_maxrss); sys.exit(bool(status))"
    arguments = [sys.executable, "-c", script, sys.executable, "-m", "rayform", *command.split()]
    return int(subprocess.check_output(arguments)) * 1024 / 1e6


if __name__ == "__main__":
    for rows in list(map(int, sys.argv[1:])) or [50_000, 500_000]:
        with tempfile.TemporaryDirectory() as folder:
            for kind in CONSTRAINTS:
                write_output(Path(folder, kind), kind, rows)
            for kind, command in COMMANDS:
                peak = peak_megabytes(command.format(out=Path(folder, kind)))
                print(f"{rows:>9,} rows  {peak:5.0f} MB  {command.format(out=kind)}", flush=True)
