"""Jobs on stub engines, and the files around them."""

import base64
import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from rayform.jobs.runner import runner
from rayform.jobs.runner.plan import Plan
from rayform.jobs.runner.settings import Settings
from tests.support.stub import Stub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
YES_OR_NO = {"temperature": 0, "max_tokens": 8, "structured_outputs": {"choice": ["yes", "no"]}}


def write_input(folder, table, **options):
    pq.write_table(pa.table(table), folder / "in.parquet", **options)


def numbered(count):
    return {"id": range(count), "text": [f"Is {number} an even number?" for number in range(count)]}


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(colour):
    return encoded(Image.new("RGB", (32, 32), colour))


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def plan(folder, **arguments):
    defaults = {"model": MODEL, "input": folder / "in.parquet", "output": folder / "out", "prompt": "{text}"}
    return Plan(Settings.from_arguments(defaults | arguments))


def run(folder, stub=None, *, use_tqdm=False, **arguments):
    return runner.run(plan(folder, **arguments), use_tqdm=use_tqdm, engine_factory=stub or Stub())


def output(folder):
    return pq.read_table(folder / "out")


def shard_files(folder):
    return sorted((folder / "out").glob("part-*.parquet"))
