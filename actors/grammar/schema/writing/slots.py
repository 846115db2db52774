"""Slots, the placeholders for quotes in a grammar. They let one compiled grammar serve every source text."""

import re
from typing import NamedTuple

from ...language.expressions import Expression
from ..logic.typed_quotes import TypedQuote
from ..reading.nodes import Count

PLACEHOLDER_START = b"\n"
"""The first byte of a placeholder. No JSON string can hold a raw line break, so it is unambiguous there."""
PLACEHOLDER = re.compile(rb'(?:^|(?<="))\n(\d+)"')


class TextQuote(NamedTuple):
    """A schema's requirements on a quote that is a plain string, and not a date or number."""

    strings: Expression
    """The strings that its patterns, formats and enums allow, without JSON escapes."""
    length: Count


Slot = TextQuote | TypedQuote
"""The requirements on a quote. Quotes with equal requirements share a slot."""


def placeholder(number: int) -> bytes:
    """Return the placeholder for slot `number`: the bytes after the opening quotation mark, up to the closing one."""
    return b'\n%d"' % number
