"""Renders the PDF pages that contain a row's quotes, with a box around each quoted value."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from PIL import Image

from ...params.errors import InputError
from ..documents.parsing import render_pages
from ..files.paths import resolved_folder
from ..media.files import AllowedFolders
from ..sources.base import PATH_COLUMN
from .excerpts import Highlight
from .output import Output
from .wording import counted

SHOWN_PAGES = 3
SIDE_PIXELS = 1200


class Outline(NamedTuple):
    quote: Highlight
    box: Sequence[float]
    """The box's left, top, right and bottom edges, as fractions of the page's size."""


class PdfPage(NamedTuple):
    number: int
    image: str
    """The page's image, as a data URL."""
    outlines: list[Outline]


class Pdf(NamedTuple):
    name: str
    pages: list[PdfPage]
    note: str = ""
    """A note for the reader on any pages that are not shown, and why."""


def shown_pdf(output: Output, row: pa.RecordBatch, spans: Iterable[tuple[Highlight, dict[str, Any]]]) -> Pdf | None:
    """Render the first few pages of a row's PDF that contain `spans`. Return None if the input's folder is unknown."""
    if not (folder := output.job.input_folder and resolved_folder(output.job.input_folder, output.name)):
        return None
    name, outlines = row[PATH_COLUMN][0].as_py(), defaultdict[int, list[Outline]](list)
    for quote, span in spans:
        outlines[span["page"]] += [Outline(quote, box) for box in span["boxes"]]
    numbers, others = sorted(outlines)[:SHOWN_PAGES], sorted(outlines)[SHOWN_PAGES:]
    try:
        content = AllowedFolders(folder, None).read(name)
        if len(content) != output.job.files.get(name):
            raise InputError("it has changed")
        files = render_pages(content, numbers, max_side=SIDE_PIXELS)
    except InputError:
        return Pdf(name, [], f"The pages are not shown, since {name} has changed or can no longer be read.")
    pages = [PdfPage(number, _data_url(file), outlines[number]) for number, file in zip(numbers, files, strict=True)]
    return Pdf(name, pages, f"More values are on {counted(len(others), 'other page')}." if others else "")


def _data_url(png: bytes) -> str:
    Image.open(io.BytesIO(png)).save(file := io.BytesIO(), "WEBP", quality=70)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
