"""The entry points for reading a document. The parsers are imported and run only in child processes."""

from collections.abc import Sequence
from typing import NamedTuple

from ...params.errors import InputError
from . import limits
from .isolation import isolated

MAX_SIDE_PIXELS = 2400


class Document(NamedTuple):
    """A parsed document's text and, for a PDF, the position of that text on the pages."""

    text: str
    pages: list[int] | None = None
    """For a PDF, the offset in `text` at which each page starts."""
    layout: bytes | None = None
    """For a PDF, the box of each character of `text`, as layout.py reads it."""


def parse(suffix: str, content: bytes) -> Document:
    """Read a `pdf`, `docx` or `pptx` file, or `html` in UTF-8. A bad file is an InputError that gives the cause."""
    if not content:
        raise InputError("it is empty")
    return isolated(_parse, suffix, content)


def is_pdf(content: bytes) -> bool:
    return content[:1024].lstrip(b"\xef\xbb\xbf\0 \t\r\n").startswith(b"%PDF-")


def render_pages(
    content: bytes,
    numbers: Sequence[int] | None = None,
    max_pages: int = limits.MAX_PAGES,
    max_side: int = MAX_SIDE_PIXELS,
) -> list[bytes]:
    """Render a PDF's pages as PNG files: the pages in `numbers` (from 1), or all. A bad file is an InputError."""
    return isolated(_render, content, numbers, max_pages, max_side)


def _parse(suffix: str, content: bytes) -> Document:
    if suffix == "pdf":
        from . import pdf

        document = Document(*pdf.read(content))
    elif suffix == "html":
        from . import markup

        document = Document(markup.markdown(content.decode()))
    else:
        from . import office

        document = Document(office.markdown(content))
    if len(document.text) > limits.MAX_TEXT_CHARACTERS:
        raise InputError(f"its text is longer than the limit of {limits.MAX_TEXT_CHARACTERS:,} characters")
    if not document.text and not document.pages:  # A scan can still go to a vision model.
        raise InputError("it has no text")
    return document


def _render(content: bytes, numbers: Sequence[int] | None, max_pages: int, max_side: int) -> list[bytes]:
    from . import pdf

    return pdf.render(content, numbers, max_pages, max_side)
