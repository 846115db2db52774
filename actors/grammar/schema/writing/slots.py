"""A quote's place in a grammar. The grammar is the same for every source, so it holds a placeholder there."""

import re
from typing import NamedTuple

from ...language.expressions import Expression
from ..logic.typed_quotes import TypedQuote
from ..reading.nodes import Count

PLACEHOLDER_START = b"\n"
"""No JSON string can hold a raw line break, so after an opening quotation mark this begins nothing else."""
PLACEHOLDER = re.compile(rb'(?:^|(?<="))\n(\d+)"')


class TextQuote(NamedTuple):
    """What a schema asks of a quote that stays text."""

    strings: Expression
    """By patterns, formats and enums, without escapes."""
    length: Count


Slot = TextQuote | TypedQuote
"""Quotes of which a schema asks the same share a slot."""


def placeholder(number: int) -> bytes:
    """What follows the opening quotation mark of a slot, with the closing one."""
    return b'\n%d"' % number
