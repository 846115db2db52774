"""Extracts a PDF's text and layout and renders its pages, through PDFium. Use it only in a child process."""

import ctypes
import io
import itertools
import math
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import pypdfium2 as pdfium
from pypdfium2 import raw

from ...params import media
from ...params.errors import InputError
from . import limits
from .layout import CHARACTER, LINE_BREAK, NO_BOX, SCALE, SCANNED_PAGE

DPI = 150
MARGIN = 0.75  # In points, around each glyph, for the pixels that smooth its edges.
PAGE_BREAK = "\n\n"
SCAN_AREA = 0.5
STAMP_EDGE = 0.1
"""The share of a page at each edge where scanners and signing services stamp text onto a scan."""

Box = tuple[float, float, float, float]


def read(content: bytes) -> tuple[str, list[int], bytes]:
    """Return a PDF's text, the offset at which each page starts, and each character's box. A scan's text is empty."""
    texts, layouts, has_text_layer = [], [], False
    with closing(_open(content)) as pdf:
        for index in range(len(pdf)):
            with closing(_page(pdf, index)) as page:
                characters = list(_characters(page))
                if _is_scanned(page, characters):
                    characters.append((SCANNED_PAGE, NO_BOX))
                else:
                    has_text_layer |= any(not character.isspace() for character, _ in characters)
            texts.append("".join(character for character, _ in characters))
            layouts.append(b"".join(box for _, box in characters))
    if not has_text_layer:
        return "", [0] * len(texts), b""
    starts = itertools.accumulate((len(text) + len(PAGE_BREAK) for text in texts[:-1]), initial=0)
    return PAGE_BREAK.join(texts), list(starts), (NO_BOX * len(PAGE_BREAK)).join(layouts)


def render(content: bytes, numbers: Sequence[int] | None, max_pages: int, max_side: int) -> list[bytes]:
    """Render a PDF's pages as PNG files: the pages in `numbers` (from 1), or all if it is None."""
    files = []
    with closing(_open(content)) as pdf:
        indexes = range(len(pdf)) if numbers is None else [number - 1 for number in numbers]
        media.check_count(len(indexes), max_pages)
        sizes = [pdf.get_page_size(index) for index in indexes]
        scales = [min(DPI / 72, max_side / max(size)) for size in sizes]
        if (
            sum(math.prod(size) * scale**2 for size, scale in zip(sizes, scales, strict=True))
            > media.MAX_REQUEST_PIXELS
        ):
            raise InputError(f"its {len(sizes)} pages have more than the limit of {media.MAX_REQUEST_PIXELS:,} pixels")
        for index, scale in zip(indexes, scales, strict=True):
            with closing(_page(pdf, index)) as page:
                page.render(scale=scale).to_pil().save(file := io.BytesIO(), "PNG", compress_level=1)
            files.append(file.getvalue())
            media.check_request_size(sum(map(len, files)))
    return files


def _open(content: bytes) -> pdfium.PdfDocument:
    try:
        pdf = pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InputError("it is encrypted; save a copy without a password") from None
        raise InputError("it is damaged, or is not a PDF") from None
    if len(pdf) > limits.MAX_PAGES:
        raise InputError(f"it has {len(pdf):,} pages, and the limit is {limits.MAX_PAGES:,}")
    pdf.init_forms()
    return pdf


def _page(pdf: pdfium.PdfDocument, index: int) -> pdfium.PdfPage:
    """Load a page with its filled form fields and typed notes as ordinary text."""
    page = pdf[index]
    if raw.FPDFPage_GetAnnotCount(page) and raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
        page.close()
        return pdf[index]
    return page


def _characters(page: pdfium.PdfPage) -> Iterator[tuple[str, bytes]]:
    """Yield each character that the page shows, with its entry in the layout."""
    entry_of, text_page = _placer(page), _upright_text(page)
    handle = text_page.raw
    left, right, bottom, top = (ctypes.c_double() for _ in range(4))
    codes = [raw.FPDFText_GetUnicode(handle, index) for index in range(text_page.count_chars())]
    for index, (code, following) in enumerate(itertools.pairwise([*codes, 0])):
        if 0xD800 <= code < 0xDC00 <= following < 0xE000:  # A UTF-16 pair, whose second half is dropped below.
            code = 0x10000 + (code - 0xD800 << 10) + following - 0xDC00
        character = chr(code) if code < 0x110000 else "\ufffd"
        if character.isspace():
            if character != "\r":
                yield character, LINE_BREAK if character == "\n" else NO_BOX
            continue
        ends_line = code in (2, 0xFFFE) and raw.FPDFText_IsHyphen(handle, index)  # PDFium joins the two lines.
        if character == SCANNED_PAGE or (not ends_line and unicodedata.category(character) in ("Cc", "Cs")):
            continue
        raw.FPDFText_GetCharBox(handle, index, left, right, bottom, top)
        box = left.value, bottom.value, right.value, top.value
        if min(box[2] - box[0], box[3] - box[1]) < 0.05:  # The fonts of OCR layers have empty glyphs.
            box = text_page.get_charbox(index, loose=True)
        if entry := entry_of(box):
            yield from [("-", entry), ("\n", LINE_BREAK)] if ends_line else [(character, entry)]


def _is_scanned(page: pdfium.PdfPage, characters: list[tuple[str, bytes]]) -> bool:
    """Return whether images cover at least half of a page that has text only along its edges."""
    for _, entry in characters:
        left, top, right, bottom = CHARACTER.unpack(entry)
        if min(right, bottom) > STAMP_EDGE * SCALE and max(left, top) < (1 - STAMP_EDGE) * SCALE:
            return False
    area = 0.0
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        bounds, form = image.get_bounds(), image
        while form := form.container:  # Bounds are relative to the enclosing form.
            bounds = form.get_matrix().on_rect(*bounds)
        area += (bounds[2] - bounds[0]) * (bounds[3] - bounds[1])
    return area >= SCAN_AREA * math.prod(page.get_size())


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
        return CHARACTER.pack(
            *(round(SCALE * edge) for edge in (max(left, 0), max(top, 0), min(right, 1), min(bottom, 1)))
        )

    return entry_of
