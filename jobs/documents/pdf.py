"""Extracts a PDF's text and layout and renders its pages, through PDFium. Use it only in a child process."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing

import pypdfium2 as pdfium
from pypdfium2 import raw

from ...params import media
from ...params.errors import InputError
from . import limits
from .layout import CHARACTER, NO_BOX, SCALE, SCANNED_PAGE
from .notation import TICKS
from .pdf_runs import Box, runs_of
from .reading_order import Character, Run, in_reading_order

DPI = 150
PAGE_BREAK = "\n\n"
SCAN_AREA = 0.2
STAMP_EDGE = 0.1
"""The share of a page at each edge where scanners and signing services stamp text onto a scan."""
TICKED_FIELDS = raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON


def read(content: bytes) -> tuple[str, list[int], bytes]:
    """Return a PDF's text, the offset at which each page starts, and each character's box. A scan's text is empty."""
    texts, layouts, has_text_layer = [], [], False
    with closing(_open(content)) as pdf:
        for index in range(len(pdf)):
            page, runs = _runs(pdf, index)
            with closing(page):
                characters = in_reading_order(runs)
                if _is_scanned(page, characters):
                    characters.append((SCANNED_PAGE, NO_BOX))
                else:
                    has_text_layer |= bool(characters)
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
            with closing(pdf[index]) as page:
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


def _runs(pdf: pdfium.PdfDocument, index: int) -> tuple[pdfium.PdfPage, list[Run]]:
    """Load a page and its runs of text, which include its filled form fields and typed notes."""
    page = pdf[index]
    fields = list(_fields(pdf, page))
    if raw.FPDFPage_GetAnnotCount(page):
        page.set_mediabox(*page.get_bbox())  # Flattening takes a page that inherits its size for US Letter.
        if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
            page.close()
            page = pdf[index]
    return page, runs_of(page, fields)


def _fields(pdf: pdfium.PdfDocument, page: pdfium.PdfPage) -> Iterator[tuple[str, Box]]:
    """Yield the tick, if any, and the place of each field of a form. Hide a tick's own mark, which is seldom text."""
    for index in range(raw.FPDFPage_GetAnnotCount(page) if pdf.formenv else 0):
        annotation, place, tick = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF(), ""
        kind = raw.FPDFAnnot_GetFormFieldType(pdf.formenv, annotation)
        if kind >= 0 and not raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            if kind in TICKED_FIELDS:
                tick = TICKS[bool(raw.FPDFAnnot_IsChecked(pdf.formenv, annotation))]
                raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
            raw.FPDFAnnot_GetRect(annotation, place)
            yield tick, (place.left, place.bottom, place.right, place.top)
        raw.FPDFPage_CloseAnnot(annotation)


def _is_scanned(page: pdfium.PdfPage, characters: list[Character]) -> bool:
    """Return whether images cover at least a fifth of a page that has text only along its edges."""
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
