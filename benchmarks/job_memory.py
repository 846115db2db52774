"""The peak memory of a job's processes as its input grows, with engines that answer at once.

    python benchmarks/job_memory.py [ROWS...]

Each input is one Parquet file with one row group, and each row has a kilobyte of text that does not compress.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import ray  # noqa: F401  # It bundles psutil.

import psutil  # isort: skip

ROOT = Path(__file__).parents[1]
JOB = """
import sys
from pathlib import Path
from tests.jobs.support import run
run(Path(sys.argv[1]))
"""
ROLES = {"ShardStage": "stage", "ray::Driver": "driver", "ray::Worker": "engine"}
MOST_GROWTH = 1.15


def peak_memory(rows: int) -> Counter[str]:
    """Bytes by role. Each process counts its share of the pages that it shares, those of the object store too."""
    peaks: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        generator = random.Random(0)
        texts = [generator.randbytes(500).hex() for _ in range(rows)]
        pq.write_table(pa.table({"text": texts}), f"{folder}/in.parquet", row_group_size=rows)
        job = psutil.Popen([sys.executable, "-c", JOB, folder], env=os.environ | {"PYTHONPATH": str(ROOT)})
        while job.poll() is None:
            peaks |= memory_now(job)
            time.sleep(0.25)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, "the job")
        assert pq.read_table(f"{folder}/out", columns=["row_index"])["row_index"].to_pylist() == list(range(rows))
    return peaks


def memory_now(job: psutil.Process) -> Counter[str]:
    used: Counter[str] = Counter()
    try:
        for process in [job, *job.children(recursive=True)]:
            title = " ".join(process.cmdline())
            role = "caller" if process is job else next((ROLES[name] for name in ROLES if name in title), "rest of Ray")
            used[role] += process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return Counter()
    used["all"] = used.total()
    return used


def main() -> None:
    roles = ["caller", *ROLES.values(), "rest of Ray", "all"]
    print(f"{'rows':>10}", *(f"{role:>12}" for role in roles), " (MiB)")
    totals = []
    for rows in map(int, sys.argv[1:] or (10_000, 100_000)):
        peaks = peak_memory(rows)
        totals.append(peaks["all"])
        print(f"{rows:>10,}", *(f"{peaks[role] / 2**20:>12.0f}" for role in roles), flush=True)
    if totals[-1] > MOST_GROWTH * totals[0]:
        sys.exit("memory is not flat")


if __name__ == "__main__":
    main()
