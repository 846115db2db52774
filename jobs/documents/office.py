"""Word and PowerPoint files as Markdown. Call these only in a child process."""

import html
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

import mammoth
import pptx
from pptx.enum.shapes import PP_PLACEHOLDER
from pptx.shapes.group import GroupShape

from ...params.errors import InputError
from . import limits
from .markup import markdown

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_WORD_STYLES = "p[style-name='Title'] => h1:fresh\n" + "\n".join(
    f"p[style-name='List {style}{f' {depth + 1}' * bool(depth)}'] => {'ul|ol > li > ' * depth}{tag} > li:fresh"
    for style, tag in (("Bullet", "ul"), ("Number", "ol"))
    for depth in range(3)
)


def word(content: bytes) -> str:
    """Return the page headers, the body with its footnotes, and the page footers."""
    archive = _archive(content)
    body = mammoth.convert_to_html(
        io.BytesIO(content),
        style_map=_WORD_STYLES,
        convert_image=lambda image: [],
        include_embedded_style_map=False,
        external_file_access=False,
    )
    blocks = [_margin_text(archive, "header"), markdown(body.value), _margin_text(archive, "footer")]
    return "\n\n".join(filter(None, blocks))


def slides(content: bytes) -> str:
    """Return each slide's title as a heading, then its shapes and its notes."""
    _archive(content)
    blocks = []
    for slide in pptx.Presentation(io.BytesIO(content)).slides:
        title = slide.shapes.title
        if title is not None and title.text.strip():
            blocks.append(f"# {' '.join(title.text.split())}")
        blocks += _shape_texts(shape for shape in slide.shapes if shape != title)
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) and notes.text.strip():
            blocks.append(f"Notes: {notes.text}")
    return "\n\n".join(filter(str.strip, blocks)).replace("\v", "\n")


def _archive(content: bytes) -> zipfile.ZipFile:
    if content.startswith(_OLE_SIGNATURE):
        raise InputError("it is encrypted, or in the format of Office 2003; save a current copy without a password")
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > limits.MAX_UNPACKED_BYTES:
        raise InputError(f"it unpacks to more than the limit of {limits.MAX_UNPACKED_BYTES // 2**20} MiB")
    return archive


def _margin_text(archive: zipfile.ZipFile, kind: str) -> str:
    """Return the distinct lines of the headers or footers. mammoth skips them, and a letterhead stands there."""
    parts = [name for name in sorted(archive.namelist()) if re.fullmatch(rf"word/{kind}\d*\.xml", name)]
    lines = (
        "".join(
            node.text or " " for run in _runs(paragraph) for node in run if node.tag.endswith(("}t", "}tab", "}br"))
        )
        for name in parts
        for paragraph in ElementTree.fromstring(archive.read(name)).iterfind(".//{*}p")
    )
    return "\n".join(dict.fromkeys(filter(None, map(str.strip, lines))))


def _runs(element: ElementTree.Element) -> Iterator[ElementTree.Element]:
    """Yield a paragraph's own runs, without those of the text boxes that it anchors."""
    for child in element:
        yield from [child] if child.tag.endswith("}r") else _runs(child)


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield "\n".join(_paragraph_lines(shape))
        elif getattr(shape, "has_table", False):
            rows = ("".join(f"<td>{html.escape(cell.text)}</td>" for cell in row.cells) for row in shape.table.rows)
            yield markdown(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>".replace("\v", " "))


def _paragraph_lines(shape: Any) -> Iterator[str]:
    is_body = shape.is_placeholder and shape.placeholder_format.type in (PP_PLACEHOLDER.BODY, PP_PLACEHOLDER.OBJECT)
    for paragraph, element in zip(shape.text_frame.paragraphs, shape.element.xpath("p:txBody/a:p"), strict=True):
        has_bullet = element.xpath("a:pPr/a:buChar | a:pPr/a:buAutoNum") or (
            is_body and not element.xpath("a:pPr/a:buNone")
        )
        if paragraph.text.strip():
            yield f"{'  ' * paragraph.level}- {paragraph.text}" if has_bullet else paragraph.text
