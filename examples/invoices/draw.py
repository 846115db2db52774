"""Draws the invoices in pdfs/ with ReportLab. The companies and their details are invented.

Usage: python draw.py [FOLDER]
"""

import sys
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

from reportlab.pdfgen.canvas import Canvas

WIDTH, HEIGHT, LEFT, RIGHT = 595, 420, 44, 551  # A5, landscape.


@dataclass
class Invoice:
    supplier: str
    address: str
    number: str
    issued: date
    items: list[tuple[str, int, str]]
    """The description, quantity and unit price of each."""
    colour: str
    date_format: str
    money_format: str
    has_decimal_comma: bool = False
    has_banner: bool = False

    @property
    def subtotal(self) -> Decimal:
        return sum((quantity * Decimal(price) for _, quantity, price in self.items), Decimal())

    @property
    def total(self) -> Decimal:
        return round(self.subtotal * Decimal("1.2"), 2)

    def money(self, amount: Decimal) -> str:
        digits = f"{amount:,.2f}"
        return self.money_format.format(
            digits.translate(str.maketrans(",.", ".,")) if self.has_decimal_comma else digits
        )


INVOICES = [
    Invoice(
        "Brightwater Joinery Ltd", "14 Quay Road, Bristol", "BJ-20417", date(2031, 3, 14),
        [("Oak shelving", 6, "145.00"), ("Fitting, per hour", 8, "42.50"), ("Delivery", 1, "35.00")],
        "#1f5f5b", "%d %B %Y", "£{}", has_banner=True,
    ),
    Invoice(
        "Copperline Cloud Inc.", "820 Alder Street, Portland", "CC-88213", date(2031, 4, 22),
        [("Compute, per node", 12, "189.00"), ("Storage, per TB", 20, "21.40")],
        "#b4531f", "%B %d, %Y", "${}",
    ),
    Invoice(
        "Falkenried Papier GmbH", "Hafenweg 7, Hamburg", "FP-5092", date(2031, 5, 19),
        [("Copy paper, per box", 40, "24.90"), ("Envelopes, per box", 15, "18.20")],
        "#2b4a8b", "%d.%m.%Y", "{} €", has_decimal_comma=True, has_banner=True,
    ),
    Invoice(
        "Juniper Hill Catering", "3 Market Lane, York", "JH-0731", date(2031, 6, 27),
        [("Lunch buffet, per guest", 35, "14.50"), ("Coffee, per urn", 4, "22.00")],
        "#6b3a7d", "%d/%m/%Y", "£{}",
    ),
    Invoice(
        "Northgale Freight AB", "Kajgatan 21, Gothenburg", "NF-66140", date(2031, 7, 8),
        [("Pallet freight", 9, "310.00"), ("Customs handling", 1, "95.00"), ("Insurance", 1, "48.75")],
        "#30343f", "%Y-%m-%d", "EUR {}", has_banner=True,
    ),
    Invoice(
        "Tallow Lane Print Co.", "56 Foundry Street, Leeds", "TL-3958", date(2031, 8, 15),
        [("Brochures, per hundred", 5, "64.00"), ("Posters", 12, "8.25")],
        "#a3243b", "%d %b %Y", "£{}",
    ),
]  # fmt: skip


def draw(invoice: Invoice, file: Path) -> None:
    canvas = Canvas(str(file), pagesize=(WIDTH, HEIGHT), invariant=True)

    def write(x: float, y: float, text: str, size: int = 11, colour: str = "#222222", bold: bool = False) -> None:
        """Text left of the middle starts at `x`, and other text ends there. `y` counts from the top."""
        canvas.setFont("Helvetica-Bold" if bold else "Helvetica", size)
        canvas.setFillColor(colour)
        (canvas.drawString if x < WIDTH / 2 else canvas.drawRightString)(x, HEIGHT - y, text)

    def band(left: float, top: float, right: float, height: float, colour: str) -> None:
        canvas.setFillColor(colour)
        canvas.rect(left, HEIGHT - top - height, right - left, height, stroke=0, fill=1)

    band(0, 0, WIDTH, 92 if invoice.has_banner else 8, invoice.colour)
    ink = "#ffffff" if invoice.has_banner else invoice.colour
    write(LEFT, 50, invoice.supplier, 22, ink, bold=True)
    write(LEFT, 72, invoice.address, 11, ink)

    write(LEFT, 124, "Bill to: Mossbank Studios", bold=True)
    write(LEFT, 142, "9 Canal Walk, Manchester")
    due = invoice.issued + timedelta(days=30)
    details = {
        "Invoice number:": invoice.number,
        "Invoice date:": invoice.issued.strftime(invoice.date_format),
        "Pay by:": due.strftime(invoice.date_format),
    }
    for line, (label, value) in enumerate(details.items()):
        write(440, 124 + 20 * line, label, colour="#666666")
        write(RIGHT, 124 + 20 * line, value, 12)

    band(LEFT, 186, RIGHT, 24, "#eef0f3")
    rows = [("Item", "Quantity", "Price", "Amount")] + [
        (name, str(quantity), invoice.money(Decimal(price)), invoice.money(quantity * Decimal(price)))
        for name, quantity, price in invoice.items
    ]
    for line, row in enumerate(rows):
        for x, cell in zip((LEFT + 8, 350, 440, RIGHT - 8), row, strict=True):
            write(x, 202 + 25 * line, cell, bold=not line)

    band(LEFT, 296, RIGHT, 0.7, "#c9cdd4")
    for y, label, amount in ((320, "Net", invoice.subtotal), (340, "Tax", invoice.total - invoice.subtotal)):
        write(420, y, label, colour="#666666")
        write(RIGHT - 8, y, invoice.money(amount))
    write(420, 372, "Total", 15, invoice.colour, bold=True)
    write(RIGHT - 8, 372, invoice.money(invoice.total), 15, invoice.colour, bold=True)
    canvas.save()


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "pdfs"
    folder.mkdir(parents=True, exist_ok=True)
    for invoice in INVOICES:
        draw(invoice, folder / f"{invoice.supplier.split()[0].lower()}.pdf")
    print(f"Drew {len(INVOICES)} invoices in {folder}")
