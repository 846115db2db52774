"""A PDF's text comes in the order in which a reader takes it, however the page was drawn."""

import pytest
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.platypus import Paragraph

from rayform.jobs.documents.parsing import parse
from tests.jobs.documents.support import drawn, turned

TABLE = [["Item", "Qty", "Price"], ["Bolts", "2", "150.00"], ["Nuts", "1", "320.00"], ["Washers", "5", "75.00"]]


def text_of(strings, font="Helvetica", size=10, angle=0):
    """The text of a page that has each (x, y, string), drawn in that order."""

    def page(canvas):
        canvas.translate(200, 150)
        canvas.rotate(angle)
        canvas.setFont(font, size)
        for x, y, string in strings:
            canvas.drawString(x - 200, 100 - y, string)

    return parse("pdf", turned(drawn(page), angle)).text


def column(x, lines, y=0):
    return [(x, y + 12 * number, line) for number, line in enumerate(lines)]


@pytest.mark.parametrize("angle", [0, 90, 180, 270])
@pytest.mark.parametrize("order", ["rows", "columns", "backwards", "from the right", "columns upward"])
def test_a_table_is_read_by_rows_with_its_cells_apart(order, angle):
    cells = [(100 + 70 * x, 14 * y, cell) for y, row in enumerate(TABLE) for x, cell in enumerate(row)]
    orders = {"rows": cells, "columns": sorted(cells), "backwards": cells[::-1], "columns upward": sorted(cells)[::-1]}
    cells = orders.get(order) or sorted(cells, key=lambda cell: -cell[0])
    assert text_of(cells, angle=angle) == "\n".join(map("\t".join, TABLE))


@pytest.mark.parametrize("step", [1, -1])
def test_addresses_side_by_side_stay_whole(step):
    billing, shipping = ["Quay Joinery", "12 Wharf Road", "Leeds"], ["Fjord & Co", "3 Dock Lane", "Hull"]
    strings = [*column(60, billing)[::step], *column(220, shipping)[::step], (60, -30, "Invoice")]
    assert text_of(strings) == "\n".join(["Invoice", *billing, *shipping])


def test_words_that_were_drawn_after_their_labels_follow_them():
    strings = [*column(60, ["Customer:", "Carrier:"]), *column(160, ["Quay Joinery", "Fjord & Co"])]
    assert text_of(strings) == "Customer:\tQuay Joinery\nCarrier:\tFjord & Co"


def test_columns_of_prose_are_read_one_after_the_other():
    left, right = ([f"the {side} column goes on in line {number}" for number in range(8)] for side in ("left", "right"))
    strings = [*column(20, left[:4]), *column(20, left[4:], 90), *column(210, right[:3]), *column(210, right[3:], 70)]
    assert text_of(strings) == "\n".join(left + right)


def test_cells_that_wrap_stay_whole_in_their_rows():
    cells = [["1"], ["Annual licence", "with support", "and updates"], ["Portland", "Oregon"], ["1,200.00"]]
    rows = [[column(40 + 90 * x, cell, y - 6 * len(cell)) for x, cell in enumerate(cells)] for y in (0, 50)]
    strings = [string for row in rows for cell in row for string in cell]
    assert text_of(strings).split() == " ".join(string for _, _, string in strings).split()


@pytest.mark.parametrize("slope", [-0.025, -0.015, 0.015])
def test_the_rows_of_a_leaning_scan_keep_their_amounts(slope):
    rows = [["Coffee", "25.00"], ["Paper", "3.20"], ["Milk", "4.40"]]
    strings = [
        (x, 10 * y + slope * x, cell) for y, row in enumerate(rows) for x, cell in zip((20, 340), row, strict=True)
    ]
    assert text_of(strings).split() == [cell for row in rows for cell in row]


def test_a_heading_is_not_joined_to_the_small_line_under_it_and_wide_spaces_stay_spaces():
    def page(canvas):
        canvas.setFontSize(40)
        canvas.drawString(60, 220, "No 1042")
        canvas.setFontSize(10)
        canvas.drawString(60, 200, "25 May 2031")
        canvas.drawString(60, 180, "EUR 1 250 000,00", wordSpace=12)

    assert parse("pdf", drawn(page)).text == "No 1042\n25 May 2031\nEUR 1 250 000,00"


def test_vertical_writing_is_read_down_each_column():
    pdfmetrics.registerFont(UnicodeCIDFont("HeiseiMin-W3", isVertical=True))
    assert text_of([(200, 0, "請求書5の件"), (180, 0, "合計7金額")], "HeiseiMin-W3") == "請求書5の件\n合計7金額"


def test_overprinted_text_is_read_once():
    lines = [f"Item {number}" for number in range(7)]
    assert text_of([*column(60, lines), *column(60.3, lines)]) == "\n".join(lines)


def test_a_superscript_does_not_join_the_number_before_it():
    def page(canvas):
        text = "Fee $1,250<super>1</super> for 10<super>-3</super> H<sub>2</sub>O on the 1<super>st</super>"
        text += " $9.<super>99</super>"
        paragraph = Paragraph(text, getSampleStyleSheet()["Normal"])
        paragraph.wrap(300, 100)
        paragraph.drawOn(canvas, 60, 200)

    assert parse("pdf", drawn(page)).text == "Fee $1,250^1 for 10^-3 H2O on the 1st $9.99"
