"""The peak memory of a job's processes as its input grows, with engines that answer at once.

    python benchmarks/job_memory.py [ROWS...] [--images column|files | --documents]

The input is one Parquet file with one row group, and each row has a kilobyte of text that does not compress.
With --images, each row is a PNG of 3 MB instead, in a Parquet column or in a file of its own.
With --documents, each row is a PDF of three pages, and the answer is a quote with its boxes.
"""

import argparse
import io
import itertools
import json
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
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

import psutil  # isort: skip

ROOT = Path(__file__).parents[1]
JOB = """
import json, sys
from pathlib import Path
from tests.jobs.support import run
run(Path(sys.argv[1]), **json.loads(sys.argv[2]))
"""
ROLES = {"ShardFeeder": "stage", "ray::Driver": "driver", "ray::Worker": "engine", "documents.isolation": "parsers"}
SIZES = {"text": (10_000, 100_000), "documents": (1000, 10_000)}
MOST_GROWTH = 1.15
IMAGES_IN_A_GROUP = 20


def write_documents(folder: Path, rows: int) -> dict[str, object]:
    generator = random.Random(0)
    folder.mkdir()
    for row in range(rows):
        canvas = Canvas(str(folder / f"{row:06}.pdf"))
        for _ in range(3):
            for line in range(20):
                canvas.drawString(50, 780 - 30 * line, generator.randbytes(24).hex(" ", 4))
            canvas.showPage()
        canvas.save()
    schema = {"type": "object", "properties": {"code": {"type": "string", "x-quote": True}}, "required": ["code"]}
    return {"input": str(folder), "sampling_params": {"structured_outputs": {"json": schema}}}


def write_input(folder: Path, rows: int, kind: str) -> dict[str, object]:
    """Write an input of `text`, `documents`, or images in a `column` or in `files`, and return the job's arguments."""
    generator = random.Random(0)
    if kind == "documents":
        return write_documents(folder / "in", rows)
    if kind == "text":
        texts = [generator.randbytes(500).hex() for _ in range(rows)]
        pq.write_table(pa.table({"text": texts}), folder / "in.parquet", row_group_size=rows)
        return {}
    buffer = io.BytesIO()
    Image.frombytes("RGB", (1000, 1000), generator.randbytes(3_000_000)).save(buffer, "PNG", compress_level=0)
    scans = (buffer.getvalue() + str(row).encode() for row in range(rows))  # Readers ignore what follows its end.
    if kind == "files":
        (folder / "in").mkdir()
        for row, scan in enumerate(scans):
            (folder / f"in/{row:06}.png").write_bytes(scan)
        return {"prompt": "Read it.", "input": str(folder / "in")}
    with pq.ParquetWriter(folder / "in.parquet", pa.schema({"scan": pa.binary()}), compression="none") as writer:
        for _ in range(0, rows, IMAGES_IN_A_GROUP):
            writer.write_table(pa.table({"scan": list(itertools.islice(scans, IMAGES_IN_A_GROUP))}))
    return {"prompt": "Read it.", "image_columns": ["scan"]}


def peak_memory(rows: int, kind: str) -> Counter[str]:
    """Bytes by role. Each process counts its share of the pages that it shares, those of the object store too."""
    peaks: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        arguments = json.dumps(write_input(Path(folder), rows, kind))
        job = psutil.Popen([sys.executable, "-c", JOB, folder, arguments], env=os.environ | {"PYTHONPATH": str(ROOT)})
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int)
    parser.add_argument("--images", dest="kind", choices=["column", "files"], default="text")
    parser.add_argument("--documents", dest="kind", action="store_const", const="documents")
    arguments = parser.parse_args()
    roles = ["caller", *ROLES.values(), "rest of Ray", "all"]
    print(f"{'rows':>10}", *(f"{role:>12}" for role in roles), " (MiB)")
    totals = []
    for rows in arguments.rows or SIZES.get(arguments.kind, (200, 2000)):
        peaks = peak_memory(rows, arguments.kind)
        totals.append(peaks["all"])
        print(f"{rows:>10,}", *(f"{peaks[role] / 2**20:>12.0f}" for role in roles), flush=True)
    if totals[-1] > MOST_GROWTH * totals[0]:
        sys.exit("memory is not flat")


if __name__ == "__main__":
    main()
