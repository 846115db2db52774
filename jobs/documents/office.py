"""Converts Word and PowerPoint to Markdown. anydoc's own Markdown has inline marks and escapes, which break quotes."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

import anydoc

from ...params.errors import InputError
from . import limits

_TEXT_TAGS = ("}t", "}tab", "}br")
_BREAKS = re.compile(r"\n+")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def markdown(content: bytes) -> str:
    """Convert a Word or PowerPoint file to Markdown: its page headers, body, footnotes and page footers, in order."""
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("it is encrypted, or in the format of Office 2003; save a current copy without a password")
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > limits.MAX_UNPACKED_BYTES:
        raise InputError(f"it unpacks to more than the limit of {limits.MAX_UNPACKED_BYTES // 2**20} MiB")
    try:
        document = anydoc.to_document(content)
    except anydoc.ResourceLimitError as error:
        raise InputError(f"it is too large to parse ({error})") from None
    notes = (f"[^{note.id}]: {_blocks(note.blocks)}" for note in document.notes)
    parts = [_margin_text(archive, "header"), _blocks(document.blocks), *notes, _margin_text(archive, "footer")]
    return "\n\n".join(filter(None, parts))


def _blocks(blocks: Iterable[anydoc.Block], separator: str = "\n\n") -> str:
    return separator.join(filter(None, map(_block, blocks)))


def _block(block: anydoc.Block) -> str:
    if block.list is not None:
        return "\n".join(_items(block.list))
    if block.table is not None:
        return _table(block.table)
    text = (block.text or _blocks(block.blocks or ()) or _inlines(block.content or ())).strip()
    return f"{'#' * block.level} {text}" if block.level and text else text


def _inlines(inlines: Iterable[anydoc.Inline]) -> str:
    return "".join(map(_inline, inlines))


def _inline(inline: anydoc.Inline) -> str:
    match inline.kind:
        case "line_break":
            return "\n"
        case "note_ref":
            return f"[^{inline.note_id}]"
        case "checkbox":
            return "[x] " if inline.checked else "[ ] "
    return inline.text or _inlines(inline.content or ())


def _items(items: anydoc.List) -> Iterator[str]:
    for number, item in enumerate(items.items, items.start):
        marker = item.marker_label or _marker(items.marker, number)
        yield f"{marker} " + _blocks(item.blocks, "\n").replace("\n", "\n  ")


def _marker(kind: str, number: int) -> str:
    if kind == "bullet":
        return "-"
    text = str(number)
    if kind.endswith("alpha") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)  # Word counts z, aa, bb.
    elif kind.endswith("roman") and 0 < number < 4000:
        text = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            text += letters * count
    return f"{text.upper() if kind.startswith('upper') else text}."


def _table(table: anydoc.Table) -> str:
    rows = [[_blocks(slot.cell.blocks) if slot.cell else "" for slot in row] for row in table.grid]
    if table.kind == "layout" or not rows:
        return "\n\n".join(cell for row in rows for cell in row if cell)
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(_BREAKS.sub(' ', cell) for cell in row)} |" for row in rows)


def _margin_text(archive: zipfile.ZipFile, kind: str) -> str:
    """Return the distinct lines of a Word file's headers or footers. anydoc skips them, but they hold letterheads."""
    parts = [name for name in sorted(archive.namelist()) if re.fullmatch(rf"word/{kind}\d*\.xml", name)]
    lines = (
        "".join(node.text or " " for run in _runs(paragraph) for node in run if node.tag.endswith(_TEXT_TAGS))
        for name in parts
        for paragraph in ElementTree.fromstring(archive.read(name)).iterfind(".//{*}p")
    )
    return "\n".join(dict.fromkeys(filter(None, map(str.strip, lines))))


def _runs(element: ElementTree.Element) -> Iterator[ElementTree.Element]:
    """Yield a paragraph's own runs, without those of the text boxes that it anchors."""
    for child in element:
        yield from [child] if child.tag.endswith("}r") else _runs(child)
