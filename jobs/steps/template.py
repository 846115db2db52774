"""Prompt templates. `{column}` and `{column.field}` are the only substitutions, and they evaluate nothing."""

import re
from collections.abc import Collection, Iterator, Mapping

from ...params.errors import InputError
from ...params.spelling import suggestion

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|\{(?P<name>[^{}]+)\}")
_JSON_PUNCTUATION = re.compile(r"""["':]""")

_PLACEHOLDER = re.compile(
    r"""
      (?<!\{) \{++ (?P<braced>[^{}]++) \}++   # Jinja, Mustache, str.format
    | \$ \w+ | %\( [^()]+ \)\w                # the shell and string.Template; the % operator
    | \uff5b [^\uff5b\uff5d]+ \uff5d          # the full-width braces of East Asian keyboards
    | \{ \w++ (?!\s*:)                        # never closed
    """,
    re.VERBOSE,
)
# The start of an example of the answer, such as `{"text": "..."}` or `{text: string}`. `{text: .100}` is none.
_EXAMPLE = re.compile(r"""\s*(("[^"]*"|'[^']*')\s*[:,]|\w+\s*:\s+(?![<>^.]\d))""")


class Template:
    """A prompt template, parsed and checked against the available columns."""

    def __init__(self, text: str, columns: Collection[str], holder: str = "the input") -> None:
        self.columns: list[str] = []
        self._literals = [""]
        position = 0
        for match in _BRACES.finditer(text):
            inside = match["escaped"] or match["name"]
            may_be_text = inside.isspace() or _JSON_PUNCTUATION.search(inside)
            if may_be_text and _without_punctuation(inside) not in map(_without_punctuation, columns):
                continue
            self._literals[-1] += text[position : match.start()]
            position = match.end()
            if match["escaped"]:
                self._literals[-1] += f"{{{inside}}}"
            elif inside in columns:
                self.columns.append(inside)
                self._literals.append("")
            else:
                raise InputError(
                    f"the prompt names the column {inside!r}, which {holder} lacks; {suggestion(inside, columns)} "
                    f"(two braces on each side make literal ones)"
                )
        self._literals[-1] += text[position:]
        unfilled = _BRACES.sub(lambda match: " " if match["name"] in self.columns else match[0], text)
        self.warnings = [
            f"{written} in the prompt is plain text, so the model never sees the column {column!r}; "
            f"only {{{column}}} stands for its cell"
            for written, column in placeholders(unfilled, columns)
            if column not in self.columns
        ]

    def fill(self, cells: Mapping[str, str]) -> str:
        filled = (cells[column] + literal for column, literal in zip(self.columns, self._literals[1:], strict=True))
        return self._literals[0] + "".join(filled)


def _without_punctuation(name: str) -> str:
    """Return a name in a form that is the same with a straight and a curly apostrophe."""
    return re.sub(r"[^\w\s]", "'", name.casefold())


def template_names(text: str) -> list[str]:
    """Return the names in a template's single braces. These may include JSON-like text that is not a column."""
    names = (match["name"] for match in _BRACES.finditer(text))
    return [name for name in names if name and not name.isspace()]


def placeholders(text: str, columns: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (text, column) for each placeholder in any common template syntax, such as `$name`, that names a column."""
    for written, braced in {match[0]: match["braced"] or "" for match in _PLACEHOLDER.finditer(text)}.items():
        if braced in columns and braced:
            yield written, braced
        elif not _EXAMPLE.match(braced):
            folded = written.casefold()
            named = [column for column in columns if _has_word(folded, column.casefold())]
            if named:  # Of `name` and `first name`, the longer; of `text` and `Text`, the one that was typed.
                yield written, max(named, key=lambda column: (len(column), column in written))


def _has_word(text: str, word: str) -> bool:
    return word != "" and word in text and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) is not None
