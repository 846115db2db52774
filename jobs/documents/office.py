"""Converts Word and PowerPoint to Markdown. anydoc's own Markdown has inline marks and escapes, which break quotes."""

import io
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator

import anydoc

from ...params.errors import InputError
from . import limits
from .notation import GAP, TICKS, closed_gaps, list_marker
from .office_xml import Element, as_shown, attribute, is_on, parse_xml

_DESCRIBING_PARTS = "word/document.xml", "word/settings.xml", "word/_rels/document.xml.rels"


def markdown(content: bytes) -> str:
    """Convert a Word or PowerPoint file to Markdown: its page headers, body, footnotes and page footers, in order."""
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("it is encrypted, or in the format of Office 2003; save a current copy without a password")
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > limits.MAX_UNPACKED_BYTES:
        raise InputError(f"it unpacks to more than the limit of {limits.MAX_UNPACKED_BYTES // 2**20} MiB")
    archive = zipfile.ZipFile(io.BytesIO(content := as_shown(archive)))
    try:
        document = anydoc.to_document(content)
    except anydoc.ResourceLimitError as error:
        raise InputError(f"it is too large to parse ({error})") from None
    notes = (f"[^{note.id}]: {_blocks(note.blocks)}" for note in document.notes)
    margins = _margins_in_use(archive)
    header, footer = (
        _margin_text(archive, (name for name in margins if kind in name)) for kind in ("header", "footer")
    )
    parts = [header, _blocks(document.blocks), *notes, footer]
    return closed_gaps("\n\n".join(filter(None, parts)))


def _blocks(blocks: Iterable[anydoc.Block], separator: str = "\n\n") -> str:
    return separator.join(filter(None, map(_block, blocks)))


def _block(block: anydoc.Block) -> str:
    if block.list is not None:
        return "\n".join(_items(block.list))
    if block.table is not None:
        return _table(block.table)
    text = (block.text or _blocks(block.blocks or ()) or _inlines(block.content or ())).strip().strip(GAP)
    return f"{'#' * block.level} {text}" if block.level and text else text


def _inlines(inlines: Iterable[anydoc.Inline]) -> str:
    groups = itertools.groupby(inlines, lambda inline: "~~" if inline.style and inline.style.strike else "")
    return "".join(mark + "".join(map(_inline, own)) + mark for mark, own in groups)


def _inline(inline: anydoc.Inline) -> str:
    match inline.kind:
        case "line_break":
            return "\n"
        case "note_ref":
            return f"[^{inline.note_id}]"
        case "checkbox":
            return f"{TICKS[bool(inline.checked)]} "
    return inline.text or _inlines(inline.content or ())


def _items(items: anydoc.List) -> Iterator[str]:
    for number, item in enumerate(items.items, items.start):
        marker = item.marker_label or list_marker(items.marker, number)
        yield f"{marker} " + _blocks(item.blocks, "\n").replace("\n", "\n  ")


def _table(table: anydoc.Table) -> str:
    rows = [[_blocks(slot.cell.blocks) if slot.cell else "" for slot in row] for row in table.grid]
    is_nested = any(block.table for row in table.grid for slot in row if slot.cell for block in slot.cell.blocks)
    if table.kind == "layout" or is_nested or not rows:
        return "\n\n".join(cell for row in rows for cell in row if cell)
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |".replace("\n", GAP) for row in rows)


def _margin_text(archive: zipfile.ZipFile, names: Iterable[str]) -> str:
    """Return the distinct lines of a Word file's headers or footers. anydoc skips them, but they hold letterheads."""
    lines = (
        "".join(node.text or GAP for run in _runs(paragraph) for node in run.iterchildren("{*}t", "{*}br"))
        for name in names
        for paragraph in parse_xml(archive.read(name)).iterfind(".//{*}p")
    )
    return "\n".join(dict.fromkeys(filter(None, (line.strip(f" {GAP}") for line in lines))))


def _margins_in_use(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the headers and footers. Word keeps those of first and even pages that are turned off."""
    names = sorted(name for name in archive.namelist() if re.fullmatch(r"word/(header|footer)\d*\.xml", name))
    if not names or not {*_DESCRIBING_PARTS} <= {*archive.namelist()}:
        return names
    body, settings, relations = (parse_xml(archive.read(name)) for name in _DESCRIBING_PARTS)
    is_used = {"first": any(map(is_on, body.iter("{*}titlePg"))), "even": is_on(settings.find("{*}evenAndOddHeaders"))}
    references = body.iter("{*}headerReference", "{*}footerReference")
    ids = {attribute(each, "id") for each in references if is_used.get(attribute(each, "type") or "", True)}
    files = {str(each.get("Target")).rpartition("/")[2] for each in relations if each.get("Id") in ids}
    return [name for name in names if name.removeprefix("word/") in files]


def _runs(element: Element) -> Iterator[Element]:
    """Yield a paragraph's own runs, without those of the text boxes that it anchors."""
    for child in element.iterchildren("*"):
        yield from [child] if str(child.tag).endswith("}r") else _runs(child)
