"""From the images in a row's cells to its request."""

import json
import threading

import pyarrow as pa
import pytest

from rayform.jobs.media.reader import MediaReader
from rayform.jobs.sources.cells import MAX_CELL_BYTES
from rayform.jobs.steps.step import Batch, RowKey
from tests.jobs.steps.support import error_of, requests_of
from tests.jobs.support import YES_OR_NO, data_url, plan, png, write_input

RED, BLUE = png("red"), png("blue")
IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}


def requests(folder, columns=None, **arguments):
    if columns is not None:
        write_input(folder, columns)
    job = plan(folder, **{"prompt": "What?"} | arguments)
    [table] = job.source.read([range(job.layout.rows)])
    return requests_of(table, job.tasks.first, folder=job.input.listing.folder)


def chats(folder, conversations, columns=None, **arguments):
    columns = {"chat": list(map(json.dumps, conversations))} | (columns or {})
    return requests(folder, columns, prompt=None, messages_column="chat", **arguments)


@pytest.mark.parametrize(
    "cells",
    [
        *(pa.array([RED], kind) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
        pa.array([RED]).dictionary_encode(),
        [{"bytes": RED, "path": "elsewhere.png"}],
        [{"bytes": None, "path": "[1] red.png"}],
        [data_url(RED)],
        ["[1] red.png"],
        [["[1] red.png"]],
        [[{"bytes": RED, "path": None}]],
    ],
    ids=lambda cells: str(pa.array(cells).type),
)
def test_every_form_of_cell(tmp_path, cells, caplog):
    (tmp_path / "[1] red.png").write_bytes(RED)
    [request] = requests(tmp_path, {"scan": cells}, image_columns=["scan"])
    assert request.prompt.images == [RED]
    assert request.prompt.messages == [{"role": "user", "content": [IMAGE, TEXT]}]
    assert not caplog.text


def test_images_keep_the_order_of_their_columns_and_lists(tmp_path):
    columns = {"back": [[BLUE, RED], []], "front": [RED, BLUE]}
    task = {"system": "Look.", "show_schema": True, "sampling_params": YES_OR_NO}
    three, one = requests(tmp_path, columns, image_columns=["front", "back"], **task)
    assert (three.prompt.images, one.prompt.images) == ([RED, BLUE, RED], [BLUE])
    assert three.prompt.messages[1]["content"] == [IMAGE, IMAGE, IMAGE, TEXT]


def test_json_lines_may_mix_the_forms(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    cells = ["red.png", [data_url(BLUE), "red.png"], {"path": "red.png"}]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"scan": cell}) for cell in cells))
    rows = requests(tmp_path, input=tmp_path / "in.jsonl", image_columns="scan")
    assert [row.prompt.images for row in rows] == [[RED], [BLUE, RED], [RED]]


def test_a_bad_cell_fails_alone_and_names_its_cause(tmp_path):
    (folder := tmp_path / "rows").mkdir()
    (tmp_path / "outside.png").write_bytes(RED)
    cells = [None, "gone.png", "../outside.png", "data:image/png;base64,!", data_url(BLUE)]
    *bad, good = requests(folder, {"scan": cells}, image_columns=["scan"])
    for row, cause in zip(bad, ["is null", "no such file", "not under the input's folder", "base64"], strict=True):
        assert error_of(row).startswith("column 'scan'")
        assert cause in error_of(row)
    assert good.prompt.images == [BLUE]
    allowed = requests(folder, image_columns=["scan"], engine={"allowed_local_media_path": tmp_path})
    assert allowed[2].prompt.images == [RED]


@pytest.mark.parametrize(("name", "error"), [("scans", "did you mean 'scan'"), ("id", "must hold bytes, paths or")])
def test_a_column_that_cannot_hold_images_is_refused(tmp_path, name, error):
    with pytest.raises(ValueError, match=error):
        requests(tmp_path, {"id": [1], "scan": [RED]}, image_columns=[name])


def test_image_columns_fill_a_conversations_places_or_go_before_its_text(tmp_path):
    own = {"type": "image_url", "image_url": {"url": data_url(BLUE)}}
    contents = ["What?", [TEXT, own], [own, TEXT, IMAGE], [IMAGE, IMAGE]]
    conversations = [[{"role": "user", "content": content}] for content in contents]
    plain, before, placed, short = chats(tmp_path, conversations, {"scan": [RED] * 4}, image_columns=["scan"])
    assert (plain.prompt.images, plain.prompt.messages[0]["content"]) == ([RED], [IMAGE, TEXT])
    assert (before.prompt.images, before.prompt.messages[0]["content"]) == ([RED, BLUE], [IMAGE, TEXT, IMAGE])
    assert (placed.prompt.images, placed.prompt.messages[0]["content"]) == ([BLUE, RED], [IMAGE, TEXT, IMAGE])
    assert "places for 2 images, but the image columns hold 1" in error_of(short)


def test_an_image_may_be_larger_than_a_text(tmp_path):
    large, text = RED + bytes(MAX_CELL_BYTES), "a" * (MAX_CELL_BYTES + 1)
    [request] = requests(tmp_path, {"scan": [large]}, image_columns=["scan"])
    assert request.prompt.images == [large]
    contents = [[{"type": "image", "url": data_url(large)}], text, [{"image": data_url(RED)}, TEXT | {"text": text}]]
    seen, *refused = chats(tmp_path, [[{"role": "user", "content": content}] for content in contents])
    assert seen.prompt.images == [large]
    assert ["the limit is 16,777,216" in error_of(row) for row in refused] == [True, True]


def test_paths_are_read_side_by_side(tmp_path, monkeypatch):
    both_are_reading = threading.Barrier(2)

    def read(self, location):
        both_are_reading.wait(30)
        return location.encode()

    monkeypatch.setattr(MediaReader, "_read_location", read)
    write_input(tmp_path, {"scan": ["a", "b"]})
    pipeline = plan(tmp_path, prompt="What?", image_columns=["scan"]).pipeline
    rows = [row for _, row in pipeline.dry_run("model", Batch(pa.table({"scan": ["a", "b"]}), [RowKey(0), RowKey(1)]))]
    assert [row.prompt.images for row in rows] == [[b"a"], [b"b"]]
