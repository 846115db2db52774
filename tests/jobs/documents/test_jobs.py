"""Whole jobs over documents, in this process."""

import base64
import io
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image, ImageChops

import rayform
from rayform.jobs.documents import parsing
from rayform.params.outputs import CompletionOutput, Span
from tests.jobs.documents.support import RED, assert_boxes_fit_the_red_ink, drawn, picture, scanned, turned, word
from tests.jobs.runner.support import Engines
from tests.jobs.support import output, plan

SCHEMA = {"type": "object", "properties": {"code": {"type": ["string", "null"], "x-quote": True}}, "required": ["code"]}
QUOTING = {"structured_outputs": {"json": SCHEMA}}


class Quoting(Engines):
    """It quotes the first code such as QJ-204, given at least 4 tokens."""

    def sample(self, request, index):
        if request.params.max_tokens < 4:
            return CompletionOutput(index, "{", [7], finish_reason="length", error="cut off")
        code = re.search(r"QJ-\d+", getattr(request.params.structured_outputs, "source", ""))
        answer = {"code": code and code[0]}
        sample = CompletionOutput(index, json.dumps(answer), [7], -1.0, finish_reason="stop", valid=True)
        sample.parsed, sample.spans = answer, [Span("/code", *code.span())] if code else []
        return sample


def invoice(canvas):
    canvas.drawString(60, 200, "Invoice number")
    canvas.setFillColor(RED)
    canvas.drawString(160, 200, "QJ-204")


PDF = turned(drawn("These terms are long.\n" * 10, invoice), 90, (20, 30, 380, 290))


@pytest.fixture
def parsed(monkeypatch):
    """How often each kind of file was parsed."""
    counts, isolated = Counter(), parsing.isolated

    def counting(function, first, *others):
        counts.update([first] if function is parsing._parse else [])
        return isolated(function, first, *others)

    monkeypatch.setattr(parsing, "isolated", counting)
    return counts


@pytest.fixture
def run(run_here, tmp_path):
    def run(files=None, max_tokens=4, params=QUOTING, **arguments):
        for name, content in (files or {}).items():
            (tmp_path / "in" / name).write_bytes(content)
        run.engines = Quoting()
        run_here(max_tokens, params, run.engines, **arguments)
        return output(tmp_path).to_pylist()

    return run


def assert_located(spans):
    [span] = spans
    assert span["page"] == 2
    assert_boxes_fit_the_red_ink(PDF, 2, span["boxes"])


def test_a_mixed_folder_is_parsed_once_and_bad_files_fail_alone(run, parsed):
    files = {"a.pdf": PDF, "b.docx": word("QJ-7"), "c.pdf": scanned("red"), "d.pdf": PDF[:500], "e.txt": b"QJ-8"}
    pdf, docx, scan, damaged, text = rows = run(files)
    assert list(pdf)[:4] == ["path", "text", "pages", "row_index"]
    assert_located(pdf["spans"])
    assert docx["spans"] == [{"path": "/code", "start": 0, "end": 4, "page": None, "boxes": None}]
    assert "c.pdf has no text layer" in scan["error"]
    assert damaged["error"] == "cannot read d.pdf: it is damaged, or is not a PDF"
    assert text["parsed"] == {"code": "QJ-8"}
    assert run() == rows
    assert parsed == {"pdf": 3, "docx": 1}


def test_a_quote_is_reused_only_while_it_stands_in_the_same_place(run, tmp_path):
    old = run({"a.pdf": PDF, "b.pdf": drawn(invoice), "c.txt": b"QJ-8"})
    (tmp_path / "out").rename(tmp_path / "old")
    new = run({"b.pdf": turned(drawn(invoice), 90)}, reuse=tmp_path / "old")
    assert (len(run.engines.requests), new[::2], new[1]["text"]) == (1, old[::2], old[1]["text"])
    assert new[1]["spans"] != old[1]["spans"]


@pytest.mark.parametrize("merge_chunks", [True, False])
def test_boxes_are_right_in_chunks(run, merge_chunks):
    rows = run({"a.pdf": PDF}, chunk_tokens=24, merge_chunks=merge_chunks)
    assert len(run.engines.requests) > 2
    assert_located(rows[-1]["spans"])


def test_a_step_on_a_later_model_has_boxes_without_a_second_parse(run, parsed):
    later = {"prompt": "{first}: {text}", "source_column": "text", "engine": {"max_model_len": 999}}
    [row] = run({"a.pdf": PDF}, steps={"first": {}, "later": later})
    assert_located(row["first_info"]["spans"])
    assert_located(row["later_info"]["spans"])
    assert parsed == {"pdf": 1}


def test_the_sample_of_a_calibration_is_not_parsed_again(run_here, tmp_path, parsed):
    class Scoring(Engines):
        def sample(self, request, index):
            sample = CompletionOutput(index, "a", [7], finish_reason="stop", valid=True)
            sample.parsed, sample.probabilities = "a", {"a": 0.6, "b": 0.4}
            return sample

    for number in range(8):
        (tmp_path / f"in/{number}.pdf").write_bytes(PDF)
    params = {"structured_outputs": {"choice": ["a", "b"], "score_choices": True}}
    assert run_here(4, params, Scoring(), calibrate=True).valid == 8
    assert parsed == {"pdf": 8}


def test_a_retry_has_boxes(run):
    with pytest.raises(rayform.RunError):
        run({"a.pdf": PDF}, max_tokens=1)
    assert_located(run(retry=True)[0]["spans"])


@pytest.mark.parametrize("pdf_comes_first", [True, False])
@pytest.mark.parametrize("arguments", [{}, {"steps": {"read": {}}}], ids=["one prompt", "steps"])
def test_an_append_gives_the_rows_of_one_run_whichever_brings_the_pdfs(run, parsed, pdf_comes_first, arguments):
    def by_path(rows):
        return {row["path"]: row | {"row_index": None} for row in rows}

    first, second = [{"a.pdf": PDF}, {"b.docx": word("QJ-7"), "c.txt": b"QJ-8"}][:: 1 if pdf_comes_first else -1]
    run(first, **arguments)
    appended = run(second, append=True, **arguments)
    assert parsed == {"pdf": 1, "docx": 1}
    assert run(**arguments) == appended and not run.engines.requests
    assert by_path(appended) == by_path(run(overwrite=True, **arguments))


@pytest.mark.parametrize(("name", "shard_rows"), [("a.txt", 2000), ("a.pdf", 250), ("a.html", 250)])
def test_documents_that_need_parsing_get_small_shards(tmp_path, name, shard_rows):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_text("Words")
    assert plan(tmp_path, input=tmp_path / "in").manifest.shard_rows == shard_rows


def test_an_edited_pdf_is_noticed(run):
    run({"a.pdf": PDF})
    with pytest.raises(ValueError, match=r"a\.pdf was edited"):
        run({"a.pdf": PDF.replace(b"%PDF-1.", b"%PDF-2.")})


@pytest.mark.parametrize(("prompt", "pages"), [("Read it.", [2]), ("Read {path}: {text}", [2, 0])])
def test_a_scan_goes_to_a_vision_model_as_its_pages(run, prompt, pages):
    files = {"a.pdf": scanned("red", "blue"), "b.docx": word("Words")}
    scan, docx = run(files, params={}, prompt=prompt, image_columns=["path"])
    assert [len(request.prompt.images) for request in run.engines.requests] == pages
    colours = [Image.open(io.BytesIO(file)).getpixel((99, 99)) for file in run.engines.requests[0].prompt.images]
    assert (scan["valid"], colours) == (True, [(255, 0, 0), (0, 0, 255)])
    assert docx["valid"] if "{text}" in prompt else "b.docx is not a PDF" in docx["error"]


def test_a_partly_scanned_pdf_fails_unless_its_scans_are_shown_or_skipped(run, tmp_path):
    files = {"a.pdf": drawn(picture("blue"), invoice), "b.pdf": PDF}
    for rows in (run(files), run(retry=True)):
        assert "a.pdf has no text layer on 1 of its pages" in rows[0]["error"]
    (tmp_path / "out").rename(tmp_path / "old")
    [span] = run(skip_scanned_pages=True, reuse=tmp_path / "old")[0]["spans"]
    assert_boxes_fit_the_red_ink(files["a.pdf"], span["page"], span["boxes"])
    assert len(run.engines.requests) == 1
    assert run(image_columns=["path"], overwrite=True)[0]["valid"]


def test_the_report_outlines_each_value_on_its_page(run, tmp_path):
    name = "<b>&.pdf"
    run({name: PDF})
    (tmp_path / "moved").mkdir()
    for folder in ("in", "out"):
        shutil.move(tmp_path / folder, tmp_path / "moved")
    page = rayform.report(tmp_path / "moved/out").html
    assert name not in page
    [encoded] = re.findall(r'src="data:image/webp;base64,([^"]+)" alt="Page 2 ', page)
    shown = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    [shares] = re.findall(r'<rect class="q0" rx="2" x="(.*)%" y="(.*)%" width="(.*)%" height="(.*)%"', page)
    x, y, width, height = (float(share) / 100 * size for share, size in zip(shares, shown.size * 2, strict=True))
    red = ImageChops.subtract(*shown.split()[:2]).point(lambda value: value > 64).getbbox()
    assert red == pytest.approx((x, y, x + width, y + height), abs=8)

    (tmp_path / "moved/in" / name).write_bytes(drawn("Another file"))
    page = rayform.report(tmp_path / "moved/out").html
    assert "image/webp" not in page
    assert "has changed or can no longer be read" in page
    assert ">QJ-204</mark>" in page


def test_a_folder_that_0_2_began_on_text_files_keeps_them_and_their_decoding(run_here, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "releases/0.2/texts", tmp_path, dirs_exist_ok=True)
    (tmp_path / "in/a.pdf").write_bytes(PDF)
    (tmp_path / "in/b.html").write_text("<p>Beside")
    assert run_here(shard_rows=2).resumed_rows == 2
    (tmp_path / "in/d.txt").write_text("four")
    run_here(shard_rows=2, append=True)
    assert output(tmp_path).select(range(3)).to_pydict() == {
        "path": ["a.txt", "b.txt", "c.md", "d.txt"],
        "text": ["one", None, "three", "four"],
        "row_index": [0, 1, 2, 3],
    }
