"""Time what a job does not compute twice, with engines that load no model. Each mode exits with 1 if it falls short.

    python benchmarks/reuse.py reuse [--rows 2000000]          # reusing 99% of the rows: speed and memory
    python benchmarks/reuse.py kill [--seconds 180]            # the work that a killed job repeats
    python benchmarks/reuse.py overhead CHECKOUT [--rows N]    # a table with no duplicates, against another checkout

`reuse` times `run` as a whole, with the start of Ray. Its memory is the peak of the summed PSS of all the job's
processes. `kill` mostly sleeps, so it may run beside another mode.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray  # noqa: F401  # It bundles psutil.

import psutil  # isort: skip

ROOT = Path(__file__).parents[1]
LEAST_ROWS_PER_SECOND, MOST_GROWTH, MOST_REPEATED_SECONDS, MOST_SLOWDOWN = 50_000, 1.25, 65, 1.05
ROW_SECONDS = 0.15
START = """
import os, sys, time
from pathlib import Path
from tests.jobs.support import run
from tests.support.stub import Stub
folder, task = Path(sys.argv[1]), {"sampling_params": {"temperature": 0}}
"""
TIMED = "started = time.perf_counter(); summary = run(folder, **task{}); print(time.perf_counter() - started{})"
FILL = """
import pyarrow as pa
from rayform.jobs.runner import runner
from rayform.jobs.steps.generate import Generate
from rayform.jobs.steps.step import POSITION
from rayform.jobs.steps.stored_types import conformed
from tests.jobs.runner.support import Engines, in_this_process
from tests.jobs.support import plan
import rayform.jobs.steps.generate

def echo(self, batch):
    yield from ()
    cells = dict(sample_index=0, valid=True, finish_reason="stop", num_input_tokens=9, num_generated_tokens=9)
    columns = {name: pa.repeat(cell, len(batch.keys)) for name, cell in cells.items()}
    columns |= {POSITION: range(len(batch.keys)), "generated_text": batch.rows["text"]}
    return conformed(pa.table(columns), pa.schema([(POSITION, pa.int64()), *self.fields]))

Generate.run, rayform.jobs.steps.generate.BATCH_ROWS = echo, 2000
runner.run(plan(folder, output=folder / "old", **task), use_tqdm=False, client=Engines(), pool=in_this_process)
"""
"""Writes the earlier output as the stub engine would, which would take it minutes."""
SLOW = f"""
def answer(request, seed, sample):
    with (folder / "answered").open("a") as file:
        print(time.time(), request.salt, file=file)
    return "yes"
run(folder, Stub(seconds=0 if (folder / "answered").exists() else {ROW_SECONDS}, answer=answer), **task)
"""


def start(code: str, folder: Path, checkout: Path = ROOT) -> psutil.Popen:
    command = [sys.executable, "-c", START + code, folder]
    return psutil.Popen(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=subprocess.PIPE)


def finish(process: psutil.Popen) -> list[float]:
    printed, _ = process.communicate()
    if process.returncode:
        sys.exit("the job failed")
    return [float(word) for word in printed.splitlines()[-1].split()] if printed else []


def write(folder: Path, rows: int, *, changed: bool = False) -> None:
    """With `changed`, one row in a hundred is edited and one in a thousand deleted."""
    ids, random = np.arange(rows), np.random.default_rng(0)
    endings = pa.array([", which came late", ", which never came"]).take((changed & (random.random(rows) < 0.01)) * 1)
    texts = pc.binary_join_element_wise("A customer writes about the order ", pa.array(ids).cast("string"), endings, "")
    table = pa.table({"id": ids, "text": texts})
    folder.mkdir(exist_ok=True)
    pq.write_table(table.filter(random.random(rows) >= 0.001 * changed), folder / "in.parquet")


def reuse(folder: Path, args: argparse.Namespace) -> bool:
    peaks = []
    for rows in ((args.rows or 2_000_000) // 10, args.rows or 2_000_000):
        write(own := folder / str(rows), rows)
        finish(start(FILL, own))
        write(own, rows, changed=True)
        job, peak = start(TIMED.format(", reuse=folder / 'old'", ", summary.rows, summary.reused_rows"), own), 0
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (job, *job.children(recursive=True))))
            time.sleep(1)
        seconds, total, reused = finish(job)
        peaks.append(peak)
        print(f"{total:,.0f} rows, {reused / total:.1%} reused: {total / seconds:,.0f} rows/s, {peak / 2**20:,.0f} MiB")
    print(f"the memory grew by {peaks[1] / peaks[0] - 1:.0%}")
    return total / seconds >= LEAST_ROWS_PER_SECOND and peaks[1] <= MOST_GROWTH * peaks[0]


def kill(folder: Path, args: argparse.Namespace) -> bool:
    write(folder, 2000)
    job = start(SLOW, folder)
    while not (folder / "answered").exists() and job.poll() is None:
        time.sleep(0.2)
    time.sleep(args.seconds)
    for process in (job, *job.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    before = np.loadtxt(folder / "answered")
    finish(start(SLOW, folder))
    repeated = before[np.isin(before[:, 1], np.loadtxt(folder / "answered")[len(before) :, 1]), 0]
    seconds = np.ptp(repeated) if len(repeated) else 0
    print(f"killed after {len(before):,} rows; {len(repeated):,} ran again, which is {seconds:.0f} seconds of work")
    return bool(seconds <= MOST_REPEATED_SECONDS) and pq.read_table(folder / "out").num_rows == 2000


def overhead(folder: Path, args: argparse.Namespace) -> bool:
    write(folder, args.rows or 40_000)
    ratios = []
    for pair in range(args.pairs):
        order = [ROOT, args.checkout.resolve()][:: -1 if pair % 2 else 1]
        jobs = (
            start(TIMED.format(f", output=folder / '{pair}-{place}'", ""), folder, each)
            for place, each in enumerate(order)
        )
        here, there = [finish(job)[0] for job in jobs][:: -1 if pair % 2 else 1]
        ratios.append(here / there)
        print(f"this checkout: {here:.2f} s; the other: {there:.2f} s", flush=True)
    print(f"median ratio {statistics.median(ratios):.3f}")
    return statistics.median(ratios) <= MOST_SLOWDOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["reuse", "kill", "overhead"])
    parser.add_argument("checkout", nargs="?", type=Path, default=ROOT)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not globals()[args.mode](Path(folder), args))


if __name__ == "__main__":
    main()
