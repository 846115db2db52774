""" "Did you mean" suggestions for misspelled names."""

import difflib
from collections.abc import Collection, Iterable

from .errors import InputError


def suggestion(name: str, known: Collection[str]) -> str:
    """Return the end of an error message: a suggestion of the nearest known name, or else a list of the names."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[nearest[0]]!r}?"
    shown = list(known)[:20]
    return f"there are {', '.join(map(repr, shown)) or 'none'}{' and more' if len(known) > len(shown) else ''}"


def require_known(what: str, names: Iterable[object], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"no {what} is named {name!r}; {suggestion(str(name), known)}")
