"""Converts HTML to Markdown with headings, lists and tables. Inline marks and escapes would break quotes."""

import re
import warnings

from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from markdownify import ATX, MarkdownConverter

_UNSEEN = "head, script, style, template, noscript, svg, [hidden]"
_INLINE = ["a", "b", "strong", "i", "em", "code", "kbd", "samp", "img", "video"]


def markdown(html: str) -> str:
    """Convert the visible text of an HTML page to Markdown, without inline formatting or escapes."""
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        soup = BeautifulSoup(html, "lxml", huge_tree=True)
    for tag in soup.select(_UNSEEN):
        tag.extract()
    for tag in soup.find_all("sup"):
        if tag.get_text()[:1].isdigit():  # Otherwise 10² would become 102.
            tag.insert(0, "^")
    for table in soup.find_all("table"):
        if table.find(["table", "h1", "h2", "h3"]):  # It lays out the page, as in most emails.
            for tag in [table, *_own(table, ["tr", "td", "th"])]:
                tag.name = "div"
        else:
            _fill_row_spans(soup, table)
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
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)(?<! ) +$", "", converter.convert_soup(soup))).strip()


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
    value = str(cell.get(attribute))
    return min(max(int(value), 1), 1000) if value.isdecimal() else 1
