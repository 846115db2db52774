"""Converts HTML to Markdown with headings, lists and tables. Inline marks and escapes would break quotes."""

import re
import warnings

from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from markdownify import ATX, MarkdownConverter

from .notation import GAP, TICKS, closed_gaps, list_marker, superscript

_UNSEEN = "title, xml, script, style, template, noscript, svg, [hidden], dialog:not([open]), datalist, rt, rp"
_BLOCKS = "address, aside, center, details, dialog, fieldset, footer, form, header, legend, main, nav, summary"
"""The elements that start a line, and that markdownify would run together."""
_LIST_KINDS = {"a": "lower_alpha", "A": "upper_alpha", "i": "lower_roman", "I": "upper_roman"}
_UNSHOWN_INPUTS = ("hidden", "password", "submit", "reset", "button", "image")
# Emails put these inside dates and numbers, so that no client makes them links. Elsewhere U+200C is spelling.
_INVISIBLE = re.compile(r"[\xad\u200b\u2060\ufeff]|(?<=[ -~])\u200c")
_INLINE = ["a", "b", "strong", "i", "em", "code", "kbd", "samp", "img", "video"]


def markdown(html: str) -> str:
    """Convert the visible text of an HTML page to Markdown, without inline formatting or escapes."""
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        soup = BeautifulSoup(html, "lxml", huge_tree=True)
    for tag in soup.select(_UNSEEN):
        tag.extract()
    for tag in soup.select("[style]:not(html, body)"):
        _apply_style(tag)
    for tag in soup.select(_BLOCKS):
        tag.name = "div"
    for tag in soup.select("input, select"):
        tag.string, tag.name = f"{GAP}{_answer(tag)}{GAP}", "span"
    for tag in soup.find_all("sup"):
        tag.string = superscript(tag.get_text())
    for tag in soup.find_all("strike"):
        tag.name = "s"
    for tag in soup.find_all("ol"):
        if tag.get("type") in _LIST_KINDS or tag.find("li", value=True, recursive=False):
            _number_items(tag)
    for table in soup.find_all("table"):
        if table.find(["table", "h1", "h2", "h3"]):  # It lays out the page, as in most emails.
            for tag in [table, *_own(table, ["tr", "td", "th"])]:
                tag.name = "div"
        else:
            _fill_row_spans(soup, table)
            for tag in table.find_all(["br", "p", "div"]):  # A cell becomes one line.
                tag.name = "span" if tag.name == "br" else tag.name
                tag.append(GAP)
    converter = MarkdownConverter(
        heading_style=ATX,
        bullets="-",
        strip=_INLINE,
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        wrap=True,
        wrap_width=None,  # Joins the lines of a paragraph's source.
    )
    text = closed_gaps(_INVISIBLE.sub("", converter.convert_soup(soup)))
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)(?<! ) +$", "", text)).strip()


def _apply_style(tag: Tag) -> None:
    """Follow what an element's own `style` says about whether and where it shows. Style sheets are not read."""
    style = dict(re.findall(r"(?:^|;)\s*([\w-]+)\s*:\s*([\w-]+)", str(tag["style"]).lower()))
    display = style.get("display", "")
    if display == "none" or (style.get("visibility") == "hidden" and not tag.select_one("[style*=visible]")):
        tag.clear()
        tag.name = tag.name if tag.name in ("td", "th") else "span"  # The cells after it stay in their columns.
    elif display.endswith(("flex", "grid")):
        for child in tag.find_all(recursive=False):
            child.append(GAP)
    elif tag.name == "span" and (display == "block" or style.get("vertical-align") == "super"):
        tag.name = "div" if display == "block" else "sup"
    elif tag.name == "span" and style.get("text-decoration") == "line-through":
        tag.name = "s"


def _answer(field: Tag) -> str:
    """Return what a form's field shows."""
    if field.name == "select":
        chosen = field.find_all("option", selected=True) or field.find_all("option", limit=1)
        return ", ".join(option.get_text(strip=True) for option in chosen)
    if (kind := str(field.get("type")).lower()) in ("checkbox", "radio"):
        return TICKS[field.has_attr("checked")]
    return "" if kind in _UNSHOWN_INPUTS else str(field.get("value", ""))


def _number_items(items: Tag) -> None:
    """Write out the markers of an ordered list, which markdownify would only count in digits."""
    kind, number = _LIST_KINDS.get(str(items.get("type")), "decimal"), _integer(items, "start", 1)
    for item in items.find_all("li", recursive=False):
        number = _integer(item, "value", number)
        if start := item.find(string=re.compile(r"\S")):
            start.insert_before(f"{list_marker(kind, number)} ")
        number += 1
    items.name = "ul"


def _own(table: Tag, names: list[str]) -> list[Tag]:
    """Return a table's elements of these names, without those of the tables inside it."""
    return [tag for tag in table.find_all(names) if tag.find_parent("table") is table]


def _fill_row_spans(soup: BeautifulSoup, table: Tag) -> None:
    """Add empty cells under each cell that spans rows, so that their neighbours stay in their columns."""
    covered_until: dict[int, int] = {}
    for number, row in enumerate(table.find_all("tr")):
        column = 0
        for cell in row.find_all(["td", "th"], recursive=False):
            while covered_until.get(column, 0) > number:
                cell.insert_before(soup.new_tag("td"))
                column += 1
            for _ in range(_span(cell, "colspan")):
                covered_until[column] = number + _span(cell, "rowspan")
                column += 1


def _span(cell: Tag, attribute: str) -> int:
    return min(max(_integer(cell, attribute, 1), 1), 1000)


def _integer(tag: Tag, attribute: str, default: int) -> int:
    value = str(tag.get(attribute))
    return int(value) if value.isdecimal() and len(value) < 10 else default
