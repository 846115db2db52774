"""A PDF's text comes in the order in which a reader takes it, however the page was drawn."""

import random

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
@pytest.mark.parametrize("order", ["rows", "columns", "backwards", *range(8)])
def test_a_table_is_read_by_rows_with_its_cells_apart(order, angle):
    cells = [(100 + 70 * x, 14 * y, cell) for y, row in enumerate(TABLE) for x, cell in enumerate(row)]
    if isinstance(order, int):
        random.Random(order).shuffle(cells)
    cells = {"columns": sorted(cells), "backwards": cells[::-1]}.get(order, cells)
    assert text_of(cells, angle=angle) == "\n".join(map("\t".join, TABLE))


@pytest.mark.parametrize("step", [1, -1])
def test_addresses_side_by_side_stay_whole(step):
    billing, shipping = ["Quay Joinery", "12 Wharf Road", "Leeds"], ["Fjord & Co", "3 Dock Lane", "Hull"]
    strings = [*column(220, shipping)[::step], *column(60, billing)[::step], (60, -30, "Invoice")]
    assert text_of(strings) == "\n".join(["Invoice", *billing, *shipping])


def test_words_that_were_drawn_after_their_labels_follow_them():
    strings = [*column(60, ["Customer:", "Carrier:"]), *column(160, ["Quay Joinery", "Fjord & Co"])]
    assert text_of(strings) == "Customer:\tQuay Joinery\nCarrier:\tFjord & Co"


def test_columns_of_prose_are_read_one_after_the_other():
    left, right = ([f"the {side} column goes on in line {number}" for number in range(8)] for side in ("left", "right"))
    strings = [*column(20, left[:4]), *column(20, left[4:], 90), *column(210, right[:3]), *column(210, right[3:], 70)]
    assert text_of(strings) == "\n".join(left + right)


def test_vertical_writing_is_read_down_each_column():
    pdfmetrics.registerFont(UnicodeCIDFont("HeiseiMin-W3", isVertical=True))
    assert text_of([(200, 0, "請求書5の件"), (180, 0, "合計7金額")], "HeiseiMin-W3") == "請求書5の件\n合計7金額"


def test_overprinted_text_is_read_once():
    lines = [f"Item {number}" for number in range(7)]
    assert text_of([*column(60, lines), *column(60.3, lines)]) == "\n".join(lines)


def test_a_superscript_does_not_join_the_number_before_it():
    def page(canvas):
        text = "Fee $1,250<super>1</super> for 10<super>-3</super> H<sub>2</sub>O on the 1<super>st</super>"
        paragraph = Paragraph(text, getSampleStyleSheet()["Normal"])
        paragraph.wrap(300, 100)
        paragraph.drawOn(canvas, 60, 200)

    assert parse("pdf", drawn(page)).text == "Fee $1,250^1 for 10^-3 H2O on the 1st"
