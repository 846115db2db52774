"""Opens a file as a stream of text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager

import webencodings
from pyarrow import fs

from .base import REQUEST_BYTES


@contextmanager
def open_text(filesystem: fs.FileSystem, path: str, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Open a file in the encoding of its byte order mark, or else in `encoding`. The mark and line ends are kept.

    A byte that does not decode becomes a surrogate, so that the caller can name its line: see `is_decoded`.
    """
    with io.BufferedReader(filesystem.open_input_stream(path, buffer_size=REQUEST_BYTES), 2**16) as stream:
        if not encoding.startswith("utf-32"):  # UTF-32's byte order mark starts like UTF-16's.
            given = webencodings.Encoding(encoding, codecs.lookup(encoding))
            mark = stream.peek(3)[:3]
            encoding = webencodings.decode(mark, given, "ignore")[1].codec_info.name
        yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")


def is_decoded(text: str) -> bool:
    """Return whether a string from `open_text` was decoded without any invalid bytes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
