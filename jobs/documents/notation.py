"""How plain text shows what documents show by their layout: list numbers, ticks, superscripts and gaps."""

import re

TICKS = {False: "[ ]", True: "[x]"}
GAP = "\ufdd0"
"""Stands for a gap between two pieces of one line, until `closed_gaps`. It is a noncharacter, so no text has it."""

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_GAPS = re.compile(f"(?<! ) *+{GAP}[ {GAP}]*+")


def list_marker(kind: str, number: int) -> str:
    """Return an item's marker in a list of a `kind` such as "bullet", "decimal", "lower_alpha" or "upper_roman"."""
    if kind == "bullet":
        return "-"
    text = str(number)
    if kind.endswith("alpha") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)  # Word counts z, aa, bb.
    elif kind.endswith("roman") and 0 < number < 4000:
        text = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            text += letters * count
    return f"{text.upper() if kind.startswith('upper') else text}."


def superscript(text: str) -> str:
    """Put a caret before a raised number. Without it, 10² would become 102."""
    return "^" * bool(re.match(r"[-\u2212]?\d", text)) + text


def closed_gaps(text: str) -> str:
    """Turn each GAP into a space, or into a tab between two digits, where a space could group one number."""

    def closed(gap: re.Match[str]) -> str:
        before, after = text[gap.start() - 1 : gap.start()], text[gap.end() : gap.end() + 1]
        if before.isdigit() and re.match(r"[.,]\d", text[gap.end() : gap.end() + 2]):  # Shops set cents apart.
            return ""
        return "\t" if before.isdigit() and after.isdigit() else " " * (before not in "\n" and after not in "\n")

    return _GAPS.sub(closed, text)
