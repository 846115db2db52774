"""One job with images, on a real engine with a tiny model."""

import io
import json
import random

import pyarrow as pa
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from rayform import BatchJob
from rayform.jobs.cli.check import report
from tests.actors.engine.models.zoo import ZOO, reference_model
from tests.jobs.support import data_url, encoded, output, plan, png, write_input

TOKENS = 6
QUESTION = {"type": "text", "text": "Which colour?"}
SYSTEM = {"role": "system", "content": "Be brief."}
TASK = {"prompt": None, "messages_column": "chat", "image_columns": ["scan"]}


def pairs():
    """Files as people have them, each with the plain file of what it shows."""
    picture = Image.frombytes("RGB", (64, 32), random.Random(0).randbytes(64 * 32 * 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    yield "rotated", encoded(picture.transpose(Image.Transpose.ROTATE_90), exif=exif), encoded(picture)

    transparent, flat = picture.convert("RGBA"), picture.copy()
    transparent.putalpha(Image.frombytes("L", (64, 32), (b"\0" * 40 + b"\xff" * 24) * 32))
    flat.paste("white", (0, 0, 40, 32))
    yield "transparent", encoded(transparent), encoded(flat)

    palette = picture.quantize(16)
    palette.paste(3, (0, 0, 40, 32))
    flat = palette.convert("RGB")
    flat.paste("white", mask=Image.frombytes("L", (64, 32), bytes(255 * (index == 3) for index in palette.tobytes())))
    yield "palette", encoded(palette, transparency=3), encoded(flat)


def asking(*files):
    parts = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in files]
    return {"role": "user", "content": [*parts, QUESTION]}


ROWS = {
    "red": ([asking(png("red"))], []),
    "blue": ([asking(png("blue"))], []),
    "red after a system message": ([SYSTEM, asking(png("red"))], []),
    "text": ([asking()], []),
    "null": ([asking()], None),
    "cut off": ([asking()], [next(pairs())[2][:3000]]),
    "no image": ([asking()], [b"<svg/>"]),
}
for name, *files in pairs():
    for form, file in zip(("as it is", "plain"), files, strict=True):
        ROWS |= {f"{name} {form} bytes": ([asking()], [file]), f"{name} {form} URL": ([asking(file)], [])}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    ZOO["idefics3"](folder / "model")
    chats, scans = zip(*ROWS.values(), strict=True)
    write_input(folder, {"chat": list(map(json.dumps, chats)), "scan": pa.array(scans, pa.list_(pa.binary()))})
    return folder


@pytest.fixture(scope="module")
def rows(folder, private_ray):
    params = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0}
    places = {"model": folder / "model", "input": folder / "in.parquet", "output": folder / "out"}
    BatchJob(**places, **TASK, sampling_params=params, engine={"dtype": "float32", "max_model_len": 256}).run()
    return dict(zip(ROWS, output(folder).to_pylist(), strict=True))


def seen(row):
    return row["num_input_tokens"], [token["token_id"] for token in row["logprobs"]]


def by_transformers(folder, files, system=()):
    processor = AutoProcessor.from_pretrained(folder / "model")
    turn = {"role": "user", "content": [*({"type": "image"} for _ in files), QUESTION]}
    text = processor.tokenizer.apply_chat_template([*system, turn], add_generation_prompt=True, tokenize=False)
    images = [[Image.open(io.BytesIO(file)) for file in files]] if files else None
    inputs = processor(text=[text], images=images, return_tensors="pt", add_special_tokens=False)
    with torch.no_grad():
        options = {"do_sample": False, "max_new_tokens": TOKENS, "eos_token_id": None}
        [tokens] = reference_model(str(folder / "model")).generate(**inputs, **options).tolist()
    return len(tokens) - TOKENS, tokens[-TOKENS:]


@pytest.mark.parametrize(("name", "plain"), [pytest.param(name, plain, id=name) for name, _, plain in pairs()])
def test_a_rotated_or_transparent_image_is_seen_as_it_shows(folder, rows, name, plain):
    answers = [seen(row) for label, row in rows.items() if label.startswith(name)]
    assert answers == [by_transformers(folder, [plain])] * 4


def test_an_image_is_seen_with_or_without_a_system_message(folder, rows):
    assert seen(rows["red"]) == by_transformers(folder, [png("red")])
    assert seen(rows["blue"]) == by_transformers(folder, [png("blue")]) != seen(rows["red"])
    assert seen(rows["red after a system message"]) == by_transformers(folder, [png("red")], [SYSTEM])
    assert seen(rows["text"]) == by_transformers(folder, [])


def test_bad_images_fail_alone_and_all_come_out_as_they_went_in(rows):
    assert [name for name, row in rows.items() if not row["valid"]] == ["null", "cut off", "no image"]
    assert rows["null"]["error"] == "column 'scan' is null"
    assert "truncated" in rows["cut off"]["error"]
    assert [row["scan"] for row in rows.values()] == [scans for _, scans in ROWS.values()]


def test_check_counts_the_tokens_and_names_the_rows_that_fail(folder, rows, tmp_path):
    lines = list(report(plan(folder, model=folder / "model", output=tmp_path, **TASK)))
    lengths = [row["num_input_tokens"] for row in rows.values() if row["valid"]]
    assert any(line.startswith(f"Prompt tokens in all 19 rows: {min(lengths)} to {max(lengths)},") for line in lines)
    assert any(line.startswith("Image tokens in the 15 rows that have images: ") for line in lines)
    failures = [f"  row {row['row_index']}: {row['error']}" for row in rows.values() if not row["valid"]]
    assert [line for line in lines if line.startswith("  row ")] == failures
