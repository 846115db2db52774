import io
import random

import pytest
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption

from rayform import InputError
from rayform.jobs.documents import limits, pdf
from rayform.jobs.documents.layout import locate
from rayform.jobs.documents.parsing import parse, render_pages
from tests.jobs.documents.support import RED, assert_boxes_fit_the_red_ink, drawn, picture, scanned, turned


def boxes_of(content, value):
    document = parse("pdf", content)
    start = document.text.index(value)
    return locate(document.pages, document.layout, start, start + len(value))


def test_pages_give_the_offset_at_which_each_starts():
    document = parse("pdf", drawn("Café one\ntwo", "", "three"))
    assert document.text == "Café one\ntwo\n\n\n\nthree"
    assert document.pages == [0, 14, 16]


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("is_upright", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_boxes_fit_a_value_on_rotated_and_cropped_pages(rotation, is_upright, seed):
    generator = random.Random(seed)
    font, size = generator.choice(["Helvetica", "Times-Italic", "Courier-Bold"]), generator.randint(7, 12)
    crop = seed and [generator.uniform(*ends) for ends in ((0, 60), (0, 30), (340, 400), (270, 300))]

    def page(canvas):
        canvas.translate(200, 150)
        canvas.rotate(rotation * is_upright)
        text = canvas.beginText(-100, 40)
        text.setFont(font, size)
        text.textLine("A line above")
        for before, after in (("Payable to ", "Quay Joinery,"), ("", "Fjord & Co")):
            text.textOut(before)
            text.setFillColor(RED)
            text.textOut(after)
            text.setFillColor("black")
            text.textLine("" if before else " by Friday")
        canvas.drawText(text)

    content = turned(drawn("The first page", page), rotation, crop)
    assert parse("pdf", content).text.endswith("A line above\nPayable to Quay Joinery,\nFjord & Co by Friday")
    number, boxes = boxes_of(content, "Quay Joinery,\nFjord & Co")
    assert (number, len(boxes)) == (2, 2)
    assert_boxes_fit_the_red_ink(content, number, boxes)


def test_a_value_that_runs_over_a_page_has_the_boxes_of_its_first():
    content = drawn("one\ntwo", "three")
    assert boxes_of(content, "two\n\nthree") == boxes_of(content, "two")


def test_text_that_is_cropped_away_is_not_read():
    assert parse("pdf", turned(drawn("shown\n\n\n\n\n\ncut off"), 0, (0, 150, 400, 300))).text.strip() == "shown"


def test_a_hyphen_at_the_end_of_a_line_stays_as_printed():
    content = drawn("a well-\nknown firm")
    assert parse("pdf", content).text == "a well-\nknown firm"
    assert len(boxes_of(content, "well-\nknown")[1]) == 2


def test_a_filled_form_field_is_text():
    def page(canvas):
        canvas.drawString(60, 230, "Amount:")
        canvas.acroForm.textfield(name="amount", value="1,480.00", x=120, y=222, height=20)

    content = drawn(page)
    assert parse("pdf", content).text.split() == ["Amount:", "1,480.00"]
    [[left, top, right, bottom]] = boxes_of(content, "1,480.00")[1]
    assert 120 / 400 < left < right < 240 / 400
    assert 58 / 300 < top < bottom < 78 / 300


def test_a_form_has_each_answer_and_tick_beside_its_label():
    def page(canvas):
        for y, label, value in ((260, "Tax paid", ""), (230, "Refund", "1,300")):
            canvas.drawString(60, y, label)
            canvas.acroForm.textfield(name=label, value=value, x=200, y=y - 6, height=20)
        for y, label in ((190, "Single"), (174, "Married")):
            canvas.drawString(76, y, label)
            canvas.acroForm.checkbox(name=label, checked=label == "Married", x=60, y=y - 2, size=12)
        for x, label in ((60, "Yes"), (160, "No")):
            canvas.drawString(x + 16, 120, label)
            canvas.acroForm.radio(name="agrees", value=label, selected=label == "No", x=x, y=118, size=12)

    assert parse("pdf", drawn(page)).text == "Tax paid\nRefund\t1,300\n[ ] Single\n[x] Married\n[ ] Yes\t[x] No"


def test_a_page_that_inherits_its_size_keeps_it_when_it_has_a_link():
    def page(canvas):
        canvas.setPageSize((842, 595))
        canvas.linkURL("https://example.com", (60, 60, 160, 80))
        canvas.setFillColor(RED)
        canvas.drawString(700, 500, "1,480.00")

    size, content = b"/MediaBox [ 0 0 842 595 ]", drawn(page)
    assert content.count(size) == content.count(b"/Type /Pages") == 1
    content = content.replace(size, b"").replace(b"/Type /Pages", b"/Type /Pages " + size)
    assert_boxes_fit_the_red_ink(content, *boxes_of(content, "1,480.00"))
    width, height = Image.open(io.BytesIO(render_pages(content)[0])).size
    assert width / height == pytest.approx(842 / 595, abs=0.01)


def test_a_scan_has_no_text_and_renders_page_by_page():
    content = scanned("red", "blue")
    assert parse("pdf", content)[:2] == ("", [0, 0])
    pages = [Image.open(io.BytesIO(file)) for file in render_pages(content)]
    assert [page.getpixel((400, 300)) for page in pages] == [(255, 0, 0), (0, 0, 255)]
    assert pages[0].size == pytest.approx((400 * 150 / 72, 300 * 150 / 72), abs=1)
    with pytest.raises(InputError, match="2 images or pages, but limit_mm_per_prompt allows 1"):
        render_pages(content, max_pages=1)


def shrunk(canvas):
    canvas.beginForm("logo")
    picture("red")(canvas)
    canvas.endForm()
    canvas.scale(0.3, 0.3)
    canvas.doForm("logo")


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (picture("red"), "\ufffc"),
        (picture("red", words="Scanned by phone", at=(250, 8)), "Scanned by phone\ufffc"),
        (picture("red", words="A title slide"), "A title slide"),
        (picture("red", width=40), ""),
        (picture("red", width=140), "\ufffc"),
        (shrunk, ""),
        ("", ""),
    ],
    ids=["scan", "stamped scan", "background", "small picture", "receipt", "shrunk picture", "blank"],
)
def test_only_a_page_that_is_a_picture_is_marked_as_scanned(page, text):
    assert parse("pdf", drawn("Terms", page)).text == f"Terms\n\n{text}"


def test_a_scanners_stamp_is_no_text_layer():
    assert parse("pdf", drawn(picture("red", words="Scanned by phone", at=(250, 8)))).text == ""


def test_a_pdf_that_only_forbids_copying_is_read():
    assert parse("pdf", drawn("open", encrypt=StandardEncryption("", "owner", canCopy=0))).text == "open"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (drawn("secret", encrypt="password"), "encrypted"),
        (drawn("cut off")[:600], "damaged"),
        (b"<html>404</html>", "not a PDF"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pdf_names_its_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        parse("pdf", content)


def test_too_many_pages_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAGES", 2)
    with pytest.raises(InputError, match="it has 3 pages, and the limit is 2"):
        pdf.read(drawn("a", "b", "c"))
