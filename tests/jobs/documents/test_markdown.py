"""Word, PowerPoint and HTML."""

import io
import re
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


def fill(grid):
    for line, texts in zip(grid.rows, CELLS, strict=True):
        for cell, text in zip(line.cells, texts, strict=True):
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


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*runs, properties=""):
    """Each run is its XML, the XML of its only child, or its text."""
    wrapped = (each if re.match("<w:(r|del|moveFrom)>", each) else f"<w:r>{each}</w:r>" for each in runs)
    runs = (each if "<" in given else run(given) for given, each in zip(runs, wrapped, strict=True))
    return f"<w:p><w:pPr>{properties}</w:pPr>{''.join(runs)}</w:p>"


def row(*cells, properties=""):
    return f"<w:tr><w:trPr>{properties}</w:trPr>{''.join(f'<w:tc>{cell}</w:tc>' for cell in cells)}</w:tr>"


def table(*rows):
    return f"<w:tbl>{''.join(rows)}</w:tbl>"


def control(content):
    return f"<w:sdt><w:sdtContent>{content}</w:sdtContent></w:sdt>"


def field(data):
    return f'<w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar><w:fldChar w:fldCharType="end"/>'


def symbol(font, code):
    return f'<w:sym w:font="{font}" w:char="{code}"/>'


CLAUSE, DELETED = '<w:pStyle w:val="ListNumber"/>', "<w:del><w:r><w:delText>Old</w:delText></w:r></w:del>"
RAISED = '<w:vertAlign w:val="superscript"/>'
CURRENCIES = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="USD"/><w:listEntry w:val="EUR"/></w:ddList>'
RESULT = f'<w:fldChar w:fldCharType="separate"/></w:r>{run("EUR")}<w:r>'
LINES = [
    (["PO", "<w:noBreakHyphen/>", "1182 ", "<w:noBreakHyphen/>", "45.00"], "PO-1182 -45.00"),
    (["Nuts", "<w:tab/>", "2", "<w:tab/>", "150", "<w:ptab/>", "300"], "Nuts 2\t150\t300"),
    (["$1,250", run("1", RAISED), run("2", RAISED), " 1", run("st", RAISED)], "$1,250^12 1st"),
    (["Fee: ", run("floor is 900 ", "<w:vanish/>"), run("950", '<w:vanish w:val="0"/>')], "Fee: 950"),
    (["Ref ", DELETED, f"<w:moveFrom>{run('moved')}</w:moveFrom>", "7"], "Ref 7"),
    (["5 ", symbol("Symbol", "F06D"), "g ", symbol("Wingdings", "F0FE"), symbol("Other", "F041")], "5 μg ☑\ufffd"),
    ([field("<w:checkBox><w:checked/></w:checkBox>"), " Yes ", field("<w:checkBox/>"), " No"], "[x] Yes [ ] No"),
    (["In ", field(CURRENCIES)], "In EUR"),
    ([field(CURRENCIES).replace('<w:fldChar w:fldCharType="end', f'{RESULT}<w:fldChar w:fldCharType="end')], "EUR"),
    ([f"<w:ruby><w:rt>{run('やまだ')}</w:rt><w:rubyBase>{run('山田')}</w:rubyBase></w:ruby>", "様"], "山田様"),
]


def with_body(body):
    return edited(word(), "word/document.xml", lambda xml: xml.replace("<w:body>", f"<w:body>{body}"))


@pytest.mark.parametrize(("runs", "text"), LINES)
def test_a_line_reads_as_word_shows_it_in_the_body_and_in_a_header(runs, text):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Letterhead"
    header = edited(saved(document), "word/header1.xml", lambda xml: xml.replace("</w:p>", "</w:p>" + paragraph(*runs)))
    assert (parse("docx", with_body(paragraph(*runs))).text, parse("docx", header).text) == (
        text,
        f"Letterhead\n{text}",
    )


@pytest.mark.parametrize(
    ("blocks", "text"),
    [
        ([paragraph("$", run("9", "<w:strike/>"), run("00", "<w:b/><w:strike/>"), "950")], "$~~900~~950"),
        (
            [
                paragraph("Term", properties=CLAUSE),
                paragraph(DELETED, properties=f"{CLAUSE}<w:rPr><w:del/></w:rPr>"),
                paragraph("Payment", properties=CLAUSE),
            ],
            "1. Term\n\n2. Payment",
        ),
        (
            [table(row(paragraph(DELETED), properties="<w:del/>"), control(row(paragraph("75") + paragraph("250"))))],
            "| 75\t250 |\n| --- |",
        ),
        ([table(row(paragraph("Left"), table(row(paragraph("a"))) + paragraph()))], "Left\n\n| a |\n| --- |"),
    ],
    ids=["struck", "deleted clause", "rows", "nested table"],
)
def test_blocks_read_as_word_shows_them(blocks, text):
    assert parse("docx", with_body("".join(blocks))).text == text


def test_content_that_only_word_can_convert_is_not_silently_lost():
    with pytest.raises(InputError, match="open it there, and save it"):
        parse("docx", with_body(paragraph("Invoice") + "<w:altChunk/>"))


@pytest.mark.parametrize(("is_on", "text"), [(False, "Current"), (True, "Current\nFirst")])
def test_a_first_pages_header_counts_only_while_it_is_turned_on(is_on, text):
    [section] = (document := docx.Document()).sections
    section.header.paragraphs[0].text, section.first_page_header.paragraphs[0].text = "Current", "First"
    section.different_first_page_header_footer = is_on
    assert parse("docx", saved(document)).text == text


def test_a_slide_marks_superscripts_and_leaves_out_hidden_shapes():
    shapes = (deck := pptx.Presentation()).slides.add_slide(deck.slide_layouts[6]).shapes
    hidden, shown = shapes.add_textbox(0, 0, 9, 9), shapes.add_textbox(0, 0, 9, 9)
    hidden.text, shown.text = "Draft", "$49"
    hidden.element.nvSpPr.cNvPr.set("hidden", "1")
    cents = shown.text_frame.paragraphs[0].add_run()
    cents.text = "99"
    cents.font._element.set("baseline", "30000")
    assert parse("pptx", saved(deck)).text == "$49^99"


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
        ("$39<span style='vertical-align: super'>99</span> 10<sup>-3</sup>", "$39^99 10^-3"),
        ("<meta charset=utf-8><title>t</title><section>a</section>", "a"),
        ("<body style='display:none'>$<span style='color:red; DISPLAY: none !important'>900</span>950", "$950"),
        ("<address>1182</address><center>25</center><span style=display:block>7</span>8", "1182\n\n25\n\n7\n\n8"),
        ("<div style='display:flex'><span>Bolts</span><span>2</span><span>150.00</span></div>", "Bolts 2\t150.00"),
        ("<table><tr><td>Bolts<br>Nuts<td>75<br>250</table>", "| Bolts Nuts | 75\t250 |\n| --- | --- |"),
        ("<input value=Jo><input type=hidden value=x><input type=radio checked>Yes", "Jo [x] Yes"),
        ("<p style='display:inline-flex'><b>1,250</b><b>.00</b>", "1,250.00"),
        ("<table><tr><td>1<td style=visibility:hidden>2<td>3</table>", "| 1 |  | 3 |\n| --- | --- | --- |"),
        ("<select><option>10<option selected>20<option>30</select>", "20"),
        ("<ol type=a start=3><li><p>x</p><li value=7>y</ol>", "- c. x\n- g. y"),
        ("25&zwnj;/05&zwnj;/2031 1&#8203;480 می&zwnj;شود", "25/05/2031 1480 می\u200cشود"),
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
