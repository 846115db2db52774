"""Prompt templates. `{column}` is the only substitution, and it evaluates nothing."""

import re
from collections.abc import Collection, Mapping

from .spelling import suggestion

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|\{(?P<name>[^{}]+)\}")
_JSON_PUNCTUATION = re.compile(r"""["':]""")


class Template:
    """A template, read against the columns that the input has."""

    def __init__(self, text: str, columns: Collection[str]) -> None:
        self.columns: list[str] = []
        self._literals = [""]
        position = 0
        for match in _BRACES.finditer(text):
            inside = match["escaped"] or match["name"]
            if inside not in columns and (inside.isspace() or _JSON_PUNCTUATION.search(inside)):
                continue
            self._literals[-1] += text[position : match.start()]
            position = match.end()
            if match["escaped"]:
                self._literals[-1] += f"{{{inside}}}"
            elif inside in columns:
                self.columns.append(inside)
                self._literals.append("")
            else:
                raise ValueError(
                    f"the prompt names the column {inside!r}, which the input lacks; {suggestion(inside, columns)} "
                    f"(two braces on each side make literal ones)"
                )
        self._literals[-1] += text[position:]

    def fill(self, cells: Mapping[str, str]) -> str:
        filled = (cells[column] + literal for column, literal in zip(self.columns, self._literals[1:], strict=True))
        return self._literals[0] + "".join(filled)
