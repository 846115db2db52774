"""Matches module names against the lists in quantization configs, such as the list of modules left dense."""

import re
from collections.abc import Iterable
from itertools import combinations

from .....params.errors import InputError

_DECODERS = ("model.", "model.language_model.", "language_model.model.", "backbone.")
"""The prefixes under which publishers put the text decoder."""


class Modules:
    """A config's list of module names, which supports `in`.

    An entry is consecutive dotted parts of a name, with * as a wildcard, or `re:` and a regex for the name's start.
    """

    def __init__(self, entries: Iterable[str] | None) -> None:
        self._runs: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries or ():
            if entry.startswith("re:"):
                try:
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise InputError(f"the pattern {entry!r} for modules, which cannot be read ({error})") from error
            elif "*" in entry:
                run = ".*".join(map(re.escape, entry.replace(".*", "*").split("*")))
                self._patterns.append(re.compile(rf"(.*\.)?{run}(\.|$)"))
            else:
                self._runs.add(entry.strip("."))

    def __contains__(self, module: str) -> bool:
        """Return whether the list matches `module`, which is "lm_head" or a name relative to the text decoder."""
        names = [module] if module == "lm_head" else [decoder + module for decoder in _DECODERS]
        return any(map(self._has, names))

    def _has(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        return not self._runs.isdisjoint(runs) or any(pattern.match(name) for pattern in self._patterns)
