"""Documents as an input: each file is one row, with its `path` from the input's folder and its `text`."""

import codecs
import re
from collections.abc import Iterator, Mapping

import pyarrow as pa
import webencodings

from ...params.errors import InputError
from ..documents import limits
from ..documents.layout import SCANNED_PAGE
from ..documents.parsing import Document, parse
from .base import COMPRESSED, PATH_COLUMN, Format, blaming
from .cells import MAX_CELL_BYTES

TEXT_COLUMN = "text"
PAGES_COLUMN = "pages"
_PAGES = pa.list_(pa.int64())
LAYOUT = pa.field("__layout__", pa.struct({"pages": _PAGES, "boxes": pa.large_binary()}))
"""The positions of a PDF's characters on its pages. Steps can read this column, but it is not in the output."""

PLAIN_SUFFIXES = f"(txt|md|markdown){COMPRESSED}"
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_CHARSET = re.compile(
    rb"<(?:meta\s[^>]{0,200}?charset|\?xml\s[^>]{0,200}?encoding)\s*=\s*[\"']?([\w-]+)", re.IGNORECASE
)
_SCHEMA = pa.schema([(PATH_COLUMN, pa.string()), (TEXT_COLUMN, pa.string()), (PAGES_COLUMN, _PAGES), LAYOUT])


class Documents(Format):
    """The reader of PDF, Office, HTML and text files. Each is parsed when read, and a bad one fails only its row."""

    name = "documents"
    suffixes = f"pdf|docx|pptx|html?|{PLAIN_SUFFIXES}"
    rank = 50
    option_names = ("input_encoding", "skip_scanned_pages")
    is_row_per_file = True

    @classmethod
    def is_opaque(cls, path: str) -> bool:
        return not re.fullmatch(rf".*\.{PLAIN_SUFFIXES}", path, re.IGNORECASE | re.DOTALL)

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        self._names = {path: name for name, path in paths.items()}
        if not any(map(self.is_opaque, self._names)) and all(self._read(path) is None for path in self._names):
            raise InputError(next(iter(self.faults.values())))  # Most likely, input_encoding is missing.
        fields = [_SCHEMA.field(PATH_COLUMN), _SCHEMA.field(TEXT_COLUMN)]
        if any(map(is_pdf_name, paths)):
            fields.append(_SCHEMA.field(PAGES_COLUMN))
            self.hidden_fields = [LAYOUT]
        return [1] * len(paths), pa.schema(fields)

    def tables(self, path: str) -> Iterator[pa.Table]:
        text, pages, boxes = self._read(path) or (None, None, None)
        if text and pages and self.options.skip_scanned_pages:
            text = text.replace(SCANNED_PAGE, " ")
        layout = pages and {"pages": pages, "boxes": boxes}
        yield pa.table([[self._names[path]], [text], [pages], [layout]], schema=_SCHEMA)

    def _read(self, path: str) -> Document | None:
        """Return the parsed document, or record its row's error and return None. A storage failure is raised."""
        name, suffix = self._names[path], _suffix(path)
        limit = limits.MAX_FILE_BYTES if self.is_opaque(path) else MAX_CELL_BYTES
        with blaming(path, self.name):
            try:
                content = self._content(path, limit)
                if not self.is_opaque(path):
                    return Document(self.decoded(name, content))
                if suffix in ("html", "htm"):
                    suffix, content = "html", self.decoded(name, content).encode()
                return _parsed(name, suffix, content)
            except InputError as error:
                self.faults[path, 0] = str(error)
            except (PermissionError, FileNotFoundError) as error:
                cause = "permission denied" if isinstance(error, PermissionError) else "it is gone"
                self.faults[path, 0] = f"cannot read {name}: {cause}"
        return None

    def _content(self, path: str, limit: int) -> bytes:
        name = self._names[path]
        content = _at_most(limit, name, self.filesystem.open_input_stream(path, compression=None))
        if (codec := _CODECS.get(_suffix(path))) is None:
            return content
        try:  # Decompress separately from reading, to tell a corrupt file from a storage failure.
            return _at_most(limit, name, pa.input_stream(pa.py_buffer(content), codec))
        except OSError as error:
            raise InputError(f"cannot read {name}: it is damaged ({error})") from None

    def decoded(self, name: str, content: bytes) -> str:
        """Decode by the byte order mark, or else by an HTML file's own declaration, or else by `input_encoding`."""
        declared = _declared_encoding(content) if self.is_opaque(name) else None
        encoding = declared or webencodings.Encoding(self.options.encoding, codecs.lookup(self.options.encoding))
        try:
            is_wide = encoding.name.startswith("utf-32")  # UTF-32's byte order mark starts like UTF-16's.
            text: str = (
                content.decode(encoding.name) if is_wide else webencodings.decode(content, encoding, "strict")[0]
            )
        except UnicodeError:
            raise InputError(self.options.undecodable(name)) from None
        if text.count("\0") * 50 > len(text):  # A log may hold a stray NUL, but UTF-16 has one beside each space.
            raise InputError(f"{name} is full of NUL characters; if it is UTF-16, set input_encoding to utf-16-le")
        return text


def is_pdf_name(path: str) -> bool:
    return path.lower().endswith(".pdf")


def _suffix(path: str) -> str:
    return path.rpartition(".")[2].lower()


def _at_most(limit: int, name: str, file: pa.NativeFile) -> bytes:
    content = bytearray()
    with file:
        while len(content) <= limit and (block := file.read(2**20)):
            content += block
    if len(content) > limit:
        raise InputError(f"{name} is larger than the limit of {limit // 2**20} MiB")
    return bytes(content)


def _declared_encoding(html: bytes) -> webencodings.Encoding | None:
    label = _CHARSET.search(html, 0, 2**18)  # Styles and comments may come before it.
    # A declaration that was readable as ASCII cannot be right if it says UTF-16.
    return webencodings.lookup(label[1].decode()) if label and b"16" not in label[1] else None


def _parsed(name: str, suffix: str, content: bytes) -> Document:
    try:
        return parse(suffix, content)
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from None
