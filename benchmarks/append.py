"""How long one small file takes to append to an output of 1,000 shards, against running it alone.

    python benchmarks/append.py

The engines answer at once and load no model, so the job's own work is all that is timed. A real model adds the same
time to both.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).parents[1]
SHARDS, SHARD_ROWS, NEW_ROWS, ROUNDS = 1000, 100, 50, 3
MOST_RATIO = 2
ARGUMENTS = f"input=sys.argv[1], output=sys.argv[2], shard_rows={SHARD_ROWS}, append=True"
FILL = f"""
from tests.jobs.store.test_folder import plan, write_all
write_all(plan(Path(), {ARGUMENTS}), finish=True)
"""
JOB = f"""
from tests.jobs.support import run
run(Path(), {ARGUMENTS})
"""


def seconds(code: str, input: Path, output: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-c", f"import sys\nfrom pathlib import Path\n{code}", input, output]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return time.perf_counter() - started


def write(path: Path, rows: int) -> Path:
    pq.write_table(pa.table({"text": [f"row {row} of {path.stem}" for row in range(rows)]}), path)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "in").mkdir()
        write(folder / "in/old.parquet", SHARDS * SHARD_ROWS)
        seconds(FILL, folder / "in", folder / "out")
        old = {part: part.stat().st_mtime_ns for part in (folder / "out").glob("part-*")}
        alone, appended = [], []
        for night in range(ROUNDS):
            new = write(folder / f"in/night-{night}.parquet", NEW_ROWS)
            alone.append(seconds(JOB, new, folder / f"alone-{night}"))
            appended.append(seconds(JOB, folder / "in", folder / "out"))
        rewritten = sum(part.stat().st_mtime_ns != written for part, written in old.items())
    ratio = statistics.median(appended) / statistics.median(alone)
    print(
        f"alone: {statistics.median(alone):.1f} s; appended to {len(old):,} shards: {statistics.median(appended):.1f} s"
    )
    print(f"ratio {ratio:.2f}, and {rewritten} parts were rewritten")
    sys.exit(ratio > MOST_RATIO or rewritten > 0)


if __name__ == "__main__":
    main()
