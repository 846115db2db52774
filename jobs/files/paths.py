"""Paths and URIs as users give them."""

import os
import re
from pathlib import Path

from .uris import Uri

# One slash too, since that is what pathlib leaves of two.
_URI_IN_TEXT = re.compile(r"(?<![\w+.-])(?P<scheme>[a-zA-Z][\w+.-]+):(?P<slashes>//?)(?P<rest>[^\s'\"]+)")
_PLAIN_BUCKET = re.compile(r"(s3a?|gs|gcs)://[\w.-]+(/[^?]*)?")


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", location) is not None


def is_shared(location: str) -> bool:
    """Say whether any node of a cluster can reach a location, as it can an object store."""
    return is_uri(location) and not location.lower().startswith("file:")


def absolute(location: str, base: Path = Path()) -> str:
    """Ray's processes do not share this one's working directory."""
    return location if is_uri(location) else os.path.normpath((base / os.path.expanduser(location)).absolute())  # noqa: PTH111


def model_location(name: str, base: Path = Path()) -> str:
    """A folder becomes absolute, and a name on the Hub stays as it is."""
    folder = absolute(name, base)
    return folder if name and Path(folder).is_dir() else name


def recorded_folder(folder: str, output: str) -> str | None:
    """Return how an output records an input's folder: relative to itself on a disk, so that both may move together."""
    if is_uri(folder):
        return folder if _PLAIN_BUCKET.fullmatch(folder) else None
    return folder if is_uri(output) else os.path.relpath(os.path.realpath(folder), os.path.realpath(output))


def resolved_folder(recorded: str, output: str) -> str | None:
    """Return the location that `recorded_folder` stands for. A manifest may come from anyone, so it names no host."""
    if is_uri(recorded):
        return recorded if _PLAIN_BUCKET.fullmatch(recorded) else None
    return recorded if is_uri(output) else str(Path(output, recorded).resolve())


def without_secrets(location: str) -> str:
    """Return a path or URI without its user and its query, which may hold keys."""
    if not is_uri(location):
        return location
    uri = Uri.parse(location)
    return f"{uri.scheme}://{re.split('[?#;]', uri.place)[0] if 'http' in uri.scheme else uri.place}"


def scrubbed(message: str) -> str:
    """Remove the secrets of all URIs in a text."""

    def shown(match: re.Match[str]) -> str:
        rest = match["rest"].rstrip(".,:;)")
        place = without_secrets(f"{match['scheme']}://{rest}").partition("://")[2]
        return f"{match['scheme']}:{match['slashes']}{place}{match['rest'][len(rest) :]}"

    return _URI_IN_TEXT.sub(shown, message)
