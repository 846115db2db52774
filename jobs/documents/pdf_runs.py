"""Reads the characters that a PDF page shows, through PDFium, and groups them into runs by their positions."""

import ctypes
import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from .layout import CHARACTER, NO_BOX, SCALE, SCANNED_PAGE
from .reading_order import COLUMN_GAP, Character, Run, is_right_to_left

MARGIN = 0.75  # In points, around each glyph, for the pixels that smooth its edges.
ANGLE_STEP = 15  # In degrees. The lines of a scan's text layer lean a little, each in its own way.
# These distances between neighbouring characters are in ems.
WORD_GAP = 0.15
MOST_STRETCH = 3
MOST_RISE = 0.7
SUPERSCRIPT_RISE = 0.2

_BEFORE_CENTS = re.compile(r"[$€£] ?[\d,.]*\d[.,]$")

Box = tuple[float, float, float, float]


class _Glyph(NamedTuple):
    """A character with its position, measured as in a `Run`."""

    character: str
    entry: bytes
    space: str
    """The white space that PDFium puts before it, if any."""
    is_set_with_last: bool
    """Whether one string has it and the glyph before it, with at most one space between, as in justified text."""
    angle: int
    left: float
    right: float
    baseline: float
    em: float


def runs_of(page: pdfium.PdfPage, fields: list[tuple[str, Box]]) -> list[Run]:
    """Return a page's runs in drawing order. `fields` has the place of each field of a form, with any tick to add."""
    entry_of = _placer(page)  # Before the page is turned upright.
    groups: list[tuple[Run, list[_Glyph]]] = []
    for glyph in _glyphs(_upright_text(page), entry_of):
        if groups and _continues(*groups[-1], glyph):
            run, glyphs = groups[-1]
            run.left, run.right = min(run.left, glyph.left), max(run.right, glyph.right)
            if glyph.em > run.em:
                run.baseline, run.em = glyph.baseline, glyph.em
            glyphs.append(glyph)
        else:
            groups.append((Run(*glyph[4:]), [glyph]))
    angle = page.get_rotation()
    places = [_upright(box, angle) for _, box in fields]
    for run, glyphs in groups:
        run.characters = _spelled(glyphs)
        run.is_answer = any(
            top < run.baseline < bottom and left < run.right < right for left, top, right, bottom in places
        )
    marks = ((mark, entry, box) for mark, box in fields if mark and (entry := entry_of(box)))
    return [*(run for run, _ in groups), *(_tick(angle, *each) for each in marks)]


def _continues(run: Run, glyphs: list[_Glyph], glyph: _Glyph) -> bool:
    """Return whether `glyph` belongs to the run. A run that turns out to be vertical writing is marked as such."""
    last = glyphs[-1]
    em, drop = max(last.em, glyph.em), glyph.baseline - last.baseline
    widest = em * (MOST_STRETCH if glyph.is_set_with_last else COLUMN_GAP)
    if glyph.angle != last.angle or max(glyph.left - run.right, run.left - glyph.right) > widest:
        return False
    if abs(drop) <= MOST_RISE * min(last.em, glyph.em):
        return True
    is_wide = any(unicodedata.east_asian_width(each.character) == "W" for each in (last, glyph))
    if is_vertical := is_wide and not glyph.space and 0 < drop < 1.5 * em and (run.angle is None or len(glyphs) == 1):
        run.angle = None
    return is_vertical


def _spelled(glyphs: list[_Glyph]) -> list[Character]:
    characters: list[Character] = []
    last = None
    for glyph in _in_logical_order(glyphs):
        if last is not None:
            is_raised = last.baseline - glyph.baseline > SUPERSCRIPT_RISE * last.em and glyph.em < last.em
            # PDFium also breaks the line after a superscript.
            if glyph.space and (glyph.space not in "\r\n" or glyph.left - last.right > WORD_GAP * glyph.em):
                characters.append((" " if glyph.space.isascii() else glyph.space, NO_BOX))
            elif is_raised and glyph.character in "0123456789-\u2212":
                is_cents = _BEFORE_CENTS.search("".join(character for character, _ in characters[-16:]))
                characters += [] if is_cents else [("^", NO_BOX)]  # Or 10² would be 102.
        characters.append((glyph.character, glyph.entry))
        last = glyph
    return characters


def _in_logical_order(glyphs: list[_Glyph]) -> Iterator[_Glyph]:
    """Turn round each Arabic or Hebrew word that PDFium gives from left to right, as it does in Chrome's PDFs."""
    word: list[_Glyph] = []
    for glyph in (*glyphs, None):
        is_letter = glyph is not None and not glyph.character.isascii() and is_right_to_left(glyph.character)
        if word and (glyph is None or glyph.space or not is_letter):
            if word[0].left + WORD_GAP * word[0].em < word[-1].left:
                word = [word[-1]._replace(space=word[0].space), *(each._replace(space="") for each in word[-2::-1])]
            yield from word
            word = []
        if glyph and is_letter:
            word.append(glyph)
        elif glyph:
            yield glyph


def _glyphs(text_page: pdfium.PdfTextPage, entry_of: Callable[[Box], bytes | None]) -> Iterator[_Glyph]:
    handle, matrix = text_page.raw, raw.FS_MATRIX()
    left, right, bottom, top, x, y = (ctypes.c_double() for _ in range(6))
    codes = [raw.FPDFText_GetUnicode(handle, index) for index in range(text_page.count_chars())]
    space, last, origin, angle, size = "", 0, (math.nan, math.nan), 0, 0.0
    for index, (code, following) in enumerate(itertools.pairwise([*codes, 0])):
        if 0xD800 <= code < 0xDC00 <= following < 0xE000:  # A UTF-16 pair, whose second half is dropped below.
            code = 0x10000 + (code - 0xD800 << 10) + following - 0xDC00
        character = chr(code) if code < 0x110000 else "\ufffd"
        if character.isspace():
            space = character if space in "\r\n" else space
            continue
        if code in (2, 0xFFFE) and raw.FPDFText_IsHyphen(handle, index):  # PDFium's code for one that ends a line.
            character = "-"
        if character == SCANNED_PAGE or unicodedata.category(character) in ("Cc", "Cs"):
            continue
        raw.FPDFText_GetCharBox(handle, index, left, right, bottom, top)
        box = left.value, bottom.value, right.value, top.value
        if min(box[2] - box[0], box[3] - box[1]) < 0.05:  # The fonts of OCR layers have empty glyphs.
            box = text_page.get_charbox(index, loose=True)
        if not (entry := entry_of(box)):
            continue
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        if space or origin[1] != y.value:  # The rest of a word on one baseline is taken to have its font.
            raw.FPDFText_GetMatrix(handle, index, matrix)
            size = raw.FPDFText_GetFontSize(handle, index)
            degrees = math.degrees(math.atan2(matrix.b * size, matrix.a * size))
            angle, size = round(degrees / ANGLE_STEP) * ANGLE_STEP % 360, abs(size) * math.hypot(matrix.c, matrix.d)
        is_far = math.dist(origin, origin := (x.value, y.value)) > size  # Only then does it matter.
        is_set_with_last, last = is_far and _are_one_string(handle, last, index), index
        (start, ink_top, end, ink_bottom), (pen, baseline, _, _) = _upright(box, angle), _upright(origin * 2, angle)
        # The size of a Type 3 font may be anything.
        place = min(start, pen), end, baseline, max(size, ink_bottom - ink_top)
        yield _Glyph(character, entry, space, is_set_with_last, angle, *place)
        space = ""


def _are_one_string(handle: Any, first: int, second: int) -> bool:
    if second - first > 2 or raw.FPDFText_IsGenerated(handle, second - 1):
        return False
    one, other = (ctypes.cast(raw.FPDFText_GetTextObject(handle, index), ctypes.c_void_p) for index in (first, second))
    return one.value == other.value


def _upright(box: Box, angle: int) -> Box:
    """Turn a box in PDF coordinates so that text at `angle` is upright. Return its left, top, right and bottom."""
    if not angle:
        return box[0], -box[3], box[2], -box[1]
    cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    corners = list(itertools.product(box[::2], box[1::2]))
    xs, ys = [x * cosine + y * sine for x, y in corners], [x * sine - y * cosine for x, y in corners]
    return min(xs), min(ys), max(xs), max(ys)


def _tick(angle: int, mark: str, entry: bytes, box: Box) -> Run:
    left, top, right, bottom = _upright(box, angle)
    em = min(bottom - top, 12)  # It takes the baseline of a label of that size beside its middle.
    return Run(angle, left, right, (top + bottom) / 2 + em / 3, em, [(character, entry) for character in mark], True)


def _upright_text(page: pdfium.PdfPage) -> pdfium.PdfTextPage:
    """Rotate the page so that most of its text is upright, and return that text. PDFium jumbles rotated text."""
    text_page = page.get_textpage()
    angles = [raw.FPDFText_GetCharAngle(text_page, index) for index in range(0, text_page.count_chars(), 7)]
    rotation = statistics.mode(-round(angle / math.tau * 4) % 4 * 90 for angle in angles or [0])
    if rotation == page.get_rotation():
        return text_page
    page.set_rotation(rotation)
    return page.get_textpage()


def _placer(page: pdfium.PdfPage) -> Callable[[Box], bytes | None]:
    """Return a function from a box in PDF coordinates to its layout entry, or to None if it is cropped away."""
    x, y, x_end, y_end = page.get_bbox()
    width, height, turns = x_end - x, y_end - y, page.get_rotation() // 90

    def entry_of(box: Box) -> bytes | None:
        left, right = (box[0] - MARGIN - x) / width, (box[2] + MARGIN - x) / width
        top, bottom = (y_end - box[3] - MARGIN) / height, (y_end - box[1] + MARGIN) / height
        if not (0 <= left + right <= 2 and 0 <= top + bottom <= 2):
            return None
        for _ in range(turns):
            left, top, right, bottom = 1 - bottom, left, 1 - top, right
        if left < 0 or top < 0 or right > 1 or bottom > 1:
            left, top, right, bottom = max(left, 0), max(top, 0), min(right, 1), min(bottom, 1)
        return CHARACTER.pack(round(SCALE * left), round(SCALE * top), round(SCALE * right), round(SCALE * bottom))

    return entry_of
