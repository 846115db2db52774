"""Edits a Word or PowerPoint file's XML so that it holds what a reader sees, in elements that anydoc reads."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import TypeAlias

from lxml import etree

from ...params.errors import InputError
from .notation import GAP, TICKS, superscript

Element: TypeAlias = etree._Element

_TEXT_PARTS = re.compile(r"word/(document|footnotes|endnotes|header|footer)\d*\.xml|ppt/slides/[^/]+\.xml")
_SYMBOLS = {
    "Symbol": {code: chr(code) for code in range(0x20, 0x3F)}
    | dict(enumerate("ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", ord("A")))
    | dict(enumerate("αβχδεφγηιϕκλμνοπθρστυϖωξψζ", ord("a")))
    | dict(zip(b"\x2d\xa3\xb0\xb1\xb3\xb4\xb7\xb8\xb9\xbb", "\u2212≤°±≥\xd7•÷≠≈", strict=True)),
    "Wingdings": dict(zip(b"\x6f\x71\xa8\x78\xfd\xfe\xfc\xfb", "☐☐☐☒☒☑✓✗", strict=True)),
}
"""The characters that are common in these fonts, which have their own codes."""


def as_shown(archive: zipfile.ZipFile) -> bytes:
    """Return a copy of the file with tracked changes accepted, hidden text gone, and symbols and answers as text."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in dict.fromkeys(archive.namelist()):
            content = archive.read(name)
            if _TEXT_PARTS.fullmatch(name):
                root = parse_xml(content)
                (_edit_word if name.startswith("word/") else _edit_slide)(root)
                content = etree.tostring(root.getroottree(), encoding="utf-8")
            copy.writestr(name, content)
    return file.getvalue()


def parse_xml(content: bytes) -> Element:
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False, huge_tree=True))


def attribute(element: Element | None, name: str = "val") -> str | None:
    """Return an attribute in any namespace, since strict and transitional files have different ones."""
    pairs = () if element is None else element.items()
    return next((str(value) for key, value in pairs if etree.QName(key).localname == name), None)


def is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch) not in ("0", "false", "off")


def _edit_word(root: Element) -> None:
    if root.find(".//{*}altChunk") is not None:
        raise InputError("it has content that Word only converts on opening it; open it there, and save it")
    for element in list(_unseen(root)):
        if (parent := element.getparent()) is not None:
            parent.remove(element)
    for ruby in list(root.iter("{*}ruby")):
        _spell(ruby, "".join(each.text or "" for each in ruby.iterfind("{*}rubyBase//{*}t")))
    for control in list(root.iter("{*}sdt")):
        if control.find("{*}sdtContent//{*}tr") is not None:
            for child in control.findall("{*}sdtContent/*"):
                control.addprevious(child)
    for name, spelling in _SPELLINGS.items():
        for element in root.findall(f".//{{*}}r/{{*}}{name}"):
            _spell(element, spelling(element))
    _mark_superscripts(root, lambda run: attribute(run.find("{*}rPr/{*}vertAlign")) == "superscript")


def _edit_slide(root: Element) -> None:
    for properties in root.findall(".//{*}cNvPr[@hidden]"):
        if properties.get("hidden") in ("1", "true"):
            shape, group, *_ = list(properties.iterancestors())[1:]
            group.remove(shape)
    _mark_superscripts(root, lambda run: (attribute(run.find("{*}rPr"), "baseline") or "0")[0] not in "0-")


def _unseen(root: Element) -> Iterator[Element]:
    yield from root.iterfind(".//{*}trPr/{*}del/../..")
    yield from root.iterfind(".//{*}moveFrom/{*}r")
    yield from root.iterfind(".//{*}del/{*}r")
    for run in root.iterfind(".//{*}r/{*}rPr/{*}vanish/../.."):
        if is_on(run.find("{*}rPr/{*}vanish")):
            yield from (each for each in run if not str(each.tag).endswith("}fldChar"))  # A field must still end.
    for paragraph in root.iter("{*}p"):  # Even if it is empty, it would take a clause's number.
        if any(paragraph.find(f"{{*}}pPr/{{*}}rPr/{{*}}{mark}") is not None for mark in ("del", "moveFrom")):
            yield from paragraph.iterfind("{*}pPr/{*}pStyle")
            yield from paragraph.iterfind("{*}pPr/{*}numPr")


def _symbol(element: Element) -> str:
    code = int(attribute(element, "char") or "FFFD", 16)
    font = _SYMBOLS.get(attribute(element, "font") or "", {})
    return font.get(code % 256, "\N{REPLACEMENT CHARACTER}" if font or not chr(code).isprintable() else chr(code))


def _answer(field: Element) -> str:
    """Return the state of a form's check box or drop-down list, which Word stores in the start of its field."""
    if (box := field.find("{*}ffData/{*}checkBox")) is not None:
        states = [*box.iterfind("{*}checked"), *box.iterfind("{*}default"), None]
        return TICKS[is_on(states[0])]
    if not (entries := field.findall("{*}ffData/{*}ddList/{*}listEntry")) or _has_result(field):
        return ""
    chosen = int(attribute(field.find("{*}ffData/{*}ddList/{*}result")) or 0)
    return "".join(attribute(entry) or "" for entry in entries[chosen : chosen + 1])


def _has_result(field: Element) -> bool:
    """Return whether there is text between a field's start and its end."""
    parts = (each for run in field.getparent().itersiblings() for each in run.iter("{*}t", "{*}fldChar"))
    return next((each.text is not None for each in parts if attribute(each, "fldCharType") != "separate"), False)


_SPELLINGS: dict[str, Callable[[Element], str]] = {
    "noBreakHyphen": lambda _: "-",
    "tab": lambda _: GAP,
    "ptab": lambda _: GAP,
    "sym": _symbol,
    "fldChar": _answer,
}
"""The text of the elements in a run that anydoc would skip, or turn into a space."""


def _spell(element: Element, text: str) -> None:
    """Put `text` before a child of a run. Only the start of a field stays, since anydoc pairs it with the end."""
    if text:
        element.addprevious(spelled := element.makeelement(etree.QName(etree.QName(element).namespace, "t")))
        spelled.text = text
        spelled.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    if etree.QName(element).localname != "fldChar" and (run := element.getparent()) is not None:
        run.remove(element)


def _mark_superscripts(root: Element, is_raised: Callable[[Element], bool]) -> None:
    was_raised = False
    for run in root.iter("{*}r"):
        if (text := run.find("{*}t")) is not None and text.text:
            continues, was_raised = was_raised and run.getprevious() is not None, is_raised(run)
            if was_raised and not continues:
                text.text = superscript(text.text)
