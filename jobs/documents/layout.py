"""Where each character of a PDF's text stands on its page."""

import bisect
import re
import struct
from collections.abc import Sequence

SCALE = 2**16 - 1
CHARACTER = struct.Struct("<4H")
"""A layout has one of these for each character of the text: left, top, right and bottom, in 1/SCALE of the page."""
NO_BOX = bytes(CHARACTER.size)
"""The entry of white space."""


def locate(text: str, pages: Sequence[int], layout: bytes, start: int, end: int) -> tuple[int, list[list[float]]]:
    """Return the page on which `text[start:end]` starts, from 1, and a box for each of its lines on that page."""
    page = bisect.bisect_right(pages, start)
    boxes = []
    for line in re.compile(r".+").finditer(text, start, min([end, *pages[page : page + 1]])):
        entries = CHARACTER.iter_unpack(layout[line.start() * CHARACTER.size : line.end() * CHARACTER.size])
        if drawn := [box for box in entries if any(box)]:
            left, top, right, bottom = zip(*drawn, strict=True)
            boxes.append([round(edge / SCALE, 5) for edge in (min(left), min(top), max(right), max(bottom))])
    return page, boxes
