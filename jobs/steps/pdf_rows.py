"""Handles PDFs in a step: locates quotes on their pages, and sends scans only to a vision model."""

import functools
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...params.errors import InputError
from ..documents.layout import SCANNED_PAGE, locate
from ..documents.parsing import parse
from ..media.files import AllowedFolders
from ..sources.base import PATH_COLUMN
from ..sources.documents import LAYOUT, TEXT_COLUMN, is_pdf_name
from .step import POSITION

CARRIED = (PATH_COLUMN, LAYOUT.name)
"""The columns that a batch of PDFs always keeps, whether or not its step names them."""
PLACE_FIELDS = {"page": pa.int32(), "boxes": pa.list_(pa.list_(pa.float64()))}
"""The fields that a span in a PDF has besides its offsets: its page and its bounding boxes."""


def document_cells(
    cells: dict[str, pa.Scalar], shown: Collection[str], images: Collection[str]
) -> dict[str, pa.Scalar]:
    """Return a document's cells for the prompt. Raise InputError if the model would not see all its pages.

    Args:
        cells: The row's cells, with its path.
        shown: The columns that the prompt names.
        images: The task's image columns.
    """
    path = cells[PATH_COLUMN].as_py()
    if PATH_COLUMN in images and not is_pdf_name(path):
        if TEXT_COLUMN not in shown:
            raise InputError(f"{path} is not a PDF, so it has no pages to show; name {{text}} in the prompt")
        return cells | {PATH_COLUMN: pa.scalar([])}
    if PATH_COLUMN not in images and is_pdf_name(path) and TEXT_COLUMN in cells:
        text, remedy = cells[TEXT_COLUMN].as_py(), 'a vision model can read its pages with image_columns=["path"]'
        if text == "":
            raise InputError(f"{path} has no text layer; {remedy}")
        if text and (count := text.count(SCANNED_PAGE)):
            raise InputError(
                f"{path} has no text layer on {count} of its pages; {remedy}, or skip_scanned_pages "
                "(--skip-scanned-pages) leaves those out"
            )
    return cells


def with_boxes(answers: pa.Table, rows: pa.Table, folder: str | None) -> pa.Table:
    """Fill in the page and the boxes of each span that stands in a PDF."""
    spans: list[list[dict[str, Any]] | None] = answers["spans"].to_pylist()
    layout_at = functools.lru_cache(maxsize=1)(functools.partial(_layout, rows, folder))
    for position, of_answer in zip(answers[POSITION].to_pylist(), spans, strict=True):
        for span in of_answer or ():
            if layout := layout_at(position):
                span["page"], span["boxes"] = locate(layout[0], layout[1], span["start"], span["end"])
    field = answers.field("spans")
    return answers.set_column(answers.column_names.index("spans"), field, pa.array(spans, field.type))


def _layout(rows: pa.Table, folder: str | None, position: int) -> tuple[list[int], bytes] | None:
    if LAYOUT.name in rows.column_names and (cell := rows[LAYOUT.name][position].as_py()):
        return cell["pages"], cell["boxes"]
    # A retry takes its rows from the output, so this run has not parsed the file yet. It may be gone.
    if is_pdf_name(path := rows[PATH_COLUMN][position].as_py()):
        with suppress(InputError):
            _, pages, boxes = parse("pdf", AllowedFolders(folder, None).read(path))
            return pages or [], boxes or b""
    return None
