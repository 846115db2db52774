"""Draws a few receipts for job.yaml to read.

Usage: python draw.py [FOLDER]
"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw

RECEIPTS = {
    "Corner Bakery": {"Bread": 4.00, "Coffee": 3.50},
    "Green Market": {"Apples": 5.25, "Cheese": 7.00},
    "Harbor Books": {"Atlas": 22.00, "Novel": 9.00},
}


def draw(shop: str, prices: dict[str, float]) -> Image.Image:
    receipt = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(receipt)
    pen.text((256, 70), shop, "black", anchor="mm", font_size=56)
    for line, (name, price) in enumerate([*prices.items(), ("Total", sum(prices.values()))]):
        pen.text((60, 180 + 90 * line), name, "black", font_size=44)
        pen.text((452, 180 + 90 * line), f"{price:.2f}", "black", anchor="ra", font_size=44)
    return receipt


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[2] / "out/scans"
    folder.mkdir(parents=True, exist_ok=True)
    for shop, prices in RECEIPTS.items():
        draw(shop, prices).save(folder / f"{shop.lower().replace(' ', '-')}.png")
    print(f"Drew {len(RECEIPTS)} receipts in {folder}")
