"""The bounding box of each character of a PDF's text, used to locate a span of the text on its page."""

import bisect
import itertools
import struct
from collections.abc import Sequence

SCALE = 2**16 - 1
CHARACTER = struct.Struct("<4H")
"""A layout has one entry for each character of the text: left, top, right and bottom, in 1/SCALE of the page."""
NO_BOX = bytes(CHARACTER.size)
"""The layout entry of white space other than a line break."""
LINE_BREAK = CHARACTER.pack(SCALE, SCALE, 0, 0)
SCANNED_PAGE = "\N{OBJECT REPLACEMENT CHARACTER}"
"""Stands in a PDF's text for each page that is only a picture."""


def locate(pages: Sequence[int], layout: bytes, start: int, end: int) -> tuple[int, list[list[float]]]:
    """Return the page (from 1) on which text[start:end] starts, and a box for each of its lines on that page.

    `pages` holds each page's offset in the text. A box is [left, top, right, bottom], in fractions of the page.
    """
    page = bisect.bisect_right(pages, start)
    end, boxes = min([end, *pages[page : page + 1]]), []
    entries = filter(any, CHARACTER.iter_unpack(layout[start * CHARACTER.size : end * CHARACTER.size]))
    for is_break, line in itertools.groupby(entries, CHARACTER.unpack(LINE_BREAK).__eq__):
        if not is_break:
            left, top, right, bottom = zip(*line, strict=True)
            boxes.append([round(edge / SCALE, 5) for edge in (min(left), min(top), max(right), max(bottom))])
    return page, boxes
