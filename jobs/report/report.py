"""A report: the figures of an output's steps, as a mapping, as text and as a page."""

import html
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from . import page, terminal
from .evaluation import Evaluation


class Report(Mapping[str, Any]):
    """The result of `rayform.report`: a read-only mapping with the keys of `rayform report --json`.

    A notebook displays it as the report's page, and `print` shows the main figures.

    Example:
        >>> result = rayform.report("out", gold_column="label")
        >>> print(result["accuracy"])
        >>> result.save("report.html")
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation, self._figures = evaluation, evaluation.as_json()

    def __getitem__(self, key: str) -> Any:
        return self._figures[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        warnings = [f"warning: {warning}" for warning in self["warnings"]]
        return "\n".join([*warnings, *terminal.lines(self._evaluation)])

    @cached_property
    def html(self) -> str:
        """The report as one self-contained HTML document with no script."""
        return page.render(self._evaluation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report's HTML page to a local file.

        Args:
            path: The file to write, such as `report.html`.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).expanduser().write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles out of the notebook. Without the base, its links would load the notebook.
        document = html.escape(self.html.replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe title="rayform report" sandbox style="{style}" srcdoc="{document}"></iframe>'
