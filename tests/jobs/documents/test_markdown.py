"""Word, PowerPoint and HTML."""

import io
import socket
import zipfile

import docx
import pptx
import pytest

from rayform import InputError
from rayform.jobs.documents import limits, office
from rayform.jobs.documents.parsing import parse
from tests.jobs.documents.support import saved, word

CELLS = [["Item", "Price"], ["Nuts & <bolts>", "1,480.00"]]
TABLE = "| Item | Price |\n| --- | --- |\n| Nuts & <bolts> | 1,480.00 |"


def fill(table):
    for row, texts in zip(table.rows, CELLS, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text


def edited(content, name, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member).decode()) if member == name else old.read(member))
    return file.getvalue()


def test_word_keeps_its_letterhead_headings_lists_and_tables():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Quay Joinery\tVAT 12"
    document.sections[0].footer.paragraphs[0].text = "Registered in Wales"
    document.add_heading("Invoice", 0)
    document.add_heading("Terms", 2)
    document.add_paragraph("Order A_1*").add_run("2").bold = True
    for text, style in (("wood", "Bullet"), ("oak", "Bullet"), ("pay", "Number"), ("collect", "Number")):
        document.add_paragraph(text, f"List {style}")
    fill(document.add_table(2, 2))
    assert parse("docx", saved(document)).text.split("\n\n") == [
        "Quay Joinery VAT 12",
        "# Invoice",
        "## Terms",
        "Order A_1*2",
        "- wood\n- oak",
        "1. pay\n2. collect",
        TABLE,
        "Registered in Wales",
    ]


@pytest.mark.parametrize(
    ("style", "label", "markers"),
    [
        ("decimal", "%1.", ["1.", "2.", "3.", "4."]),
        ("upperRoman", "%1.", ["I.", "II.", "III.", "IV."]),
        ("lowerLetter", "%1.", ["a.", "b.", "c.", "d."]),
        ("decimal", "Article 7.%1", [f"Article 7.{number}" for number in "1234"]),
    ],
)
def test_clauses_have_the_numbers_that_word_shows(style, label, markers):
    document = docx.Document()
    for _ in markers:
        document.add_paragraph("Clause", "List Number")
        document.add_paragraph("Its text")
    content = edited(
        saved(document), "word/numbering.xml", lambda xml: xml.replace('"decimal"', f'"{style}"').replace("%1.", label)
    )
    assert parse("docx", content).text.split("\n\n")[::2] == [f"{marker} Clause" for marker in markers]


def test_tracked_changes_are_read_as_accepted():
    changes = "<w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:ins><w:r><w:t>60</w:t></w:r></w:ins></w:p>"
    content = edited(word("Days: "), "word/document.xml", lambda xml: xml.replace("</w:p>", changes))
    assert parse("docx", content).text == "Days: 60"


def test_slides_keep_their_titles_lists_tables_groups_and_notes():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text, slide.placeholders[1].text = "Plan", "wood\noak"
    slide.placeholders[1].text_frame.paragraphs[1].level = 1
    slide.notes_slide.notes_text_frame.text = "Speak up"
    slide = deck.slides.add_slide(deck.slide_layouts[6])
    fill(slide.shapes.add_table(2, 2, 0, 0, 99, 99).table)
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "In a\vgroup"
    slide.shapes.add_connector(1, 0, 0, 9, 9)
    blocks = ["## Plan", "- wood\n  - oak", "Speak up", TABLE, "In a\ngroup"]
    assert parse("pptx", saved(deck)).text.split("\n\n") == blocks


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<title>t</title><style>p{}</style><script>x()</script><!-- c --><h2>A</h2><p hidden>no<p>b", "## A\n\nb"),
        (
            "<p>Quay\n   Joinery &amp; <a href='/x'><b>So</b>ns</a><img src=x.png><br>Leeds",
            "Quay Joinery & Sons\nLeeds",
        ),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>", "3. a\n   - b\n4. c"),
        ("<table><tr><td>Item<td>Price<tr><td>Nuts &amp; &lt;bolts><td>1,480.00</table>", TABLE),
        ("<table><tr><td rowspan=2>a<td>b<tr><td>c</table>", "| a | b |\n| --- | --- |\n|  | c |"),
        ("<table><tr><td><p>one<p>two<td><table><tr><td>a</table></table>", "one\n\ntwo\n\n| a |\n| --- |"),
        ("10<sup>2</sup> on the 1<sup>st</sup>", "10^2 on the 1st"),
        ("<meta charset=latin1>Zoë", "Zoë"),
        pytest.param("<div>" * 400 + "deep" + "</div>" * 400 + "after", "deep\n\nafter", id="deep"),
        pytest.param("<div>" * 2500 + "deep" + "</div>" * 2500 + "after", "deep\n\nafter", id="deeper"),
    ],
)
def test_html(html, text):
    assert parse("html", html.encode()).text == text


@pytest.mark.parametrize("suffix", ["docx", "pptx"])
@pytest.mark.parametrize(
    ("content", "cause"), [(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "encrypted"), (b"PK\3\4 cut off", "damaged")]
)
def test_a_bad_office_file_names_its_cause(suffix, content, cause):
    with pytest.raises(InputError, match=cause):
        parse(suffix, content)


def test_a_document_without_text_says_so():
    with pytest.raises(InputError, match="it has no text"):
        parse("docx", word())


def test_an_archive_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**20)
    content = word("a" * 2**20)
    assert len(content) < 2**16
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MiB"):
        office.markdown(content)


def test_a_document_opens_no_other_file_and_reaches_no_host(tmp_path):
    (other := tmp_path / "other.txt").write_text("OTHER FILE")
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "own HERE"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in (other.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/"):
            doctype = f'<!DOCTYPE x [<!ENTITY e SYSTEM "{target}">]>'

            def with_entity(xml, doctype=doctype):
                return xml.replace("?>", f"?>{doctype}", 1).replace("HERE", "&e;")

            links = f'<link rel=stylesheet href="{target}"><img src="{target}"><iframe src="{target}"></iframe>'
            for suffix, content in {
                "docx": edited(word("own HERE"), "word/document.xml", with_entity),
                "pptx": edited(saved(deck), "ppt/slides/slide1.xml", with_entity),
                "html": f"{doctype}<p>own &e;{links}".encode(),
            }.items():
                text = parse(suffix, content).text
                assert "own" in text
                assert "OTHER FILE" not in text
        with pytest.raises(BlockingIOError):
            server.accept()
