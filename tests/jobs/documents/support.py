"""Documents written by other libraries than those that read them."""

import io

import docx
import numpy as np
import pypdfium2 as pdfium
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

RED = "#ff0000"


def drawn(*pages, **options):
    """A PDF of 400 by 300 points. Each page is a function that draws on a canvas, or its lines of text."""
    canvas = Canvas(file := io.BytesIO(), pagesize=(400, 300), invariant=True, **options)
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            for number, line in enumerate(page.splitlines()):
                canvas.drawString(60, 230 - 20 * number, line)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def picture(colour, width=400, words="", at=(60, 150)):
    """A page with a picture of its full height, and `words` over it."""

    def draw(canvas):
        canvas.drawImage(ImageReader(Image.new("RGB", (40, 30), colour)), 0, 0, width, 300)
        canvas.drawString(*at, words)

    return draw


def scanned(*colours):
    return drawn(*map(picture, colours))


def turned(content, rotation, crop=None):
    pdf = pdfium.PdfDocument(content)
    for page in pdf:
        page.set_rotation(rotation)
        if crop:
            page.set_cropbox(*crop)
    return saved(pdf)


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def word(*paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    return saved(document)


def assert_boxes_fit_the_red_ink(content, page, boxes):
    """The boxes hold every red pixel of the rendered page, and each is at most 2 points larger than what it holds."""
    scale = 3
    pixels = np.asarray(pdfium.PdfDocument(content)[page - 1].render(scale=scale).to_pil().convert("RGB")).astype(int)
    red, (height, width) = pixels[..., 0] - pixels[..., 1] > 32, pixels.shape[:2]
    uncovered = red.copy()
    assert boxes
    for box in boxes:
        left, top, right, bottom = (round(edge * size) for edge, size in zip(box, (width, height) * 2, strict=True))
        ys, xs = np.nonzero(red[top:bottom, left:right])
        assert max(xs.min(), ys.min(), right - left - xs.max(), bottom - top - ys.max()) <= 2 * scale
        uncovered[top:bottom, left:right] = False
    assert not uncovered.any()
