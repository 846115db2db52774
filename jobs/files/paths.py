"""Resolves the paths and URIs that users give, and removes secrets from them."""

import os
import re
from pathlib import Path

from .uris import Uri

# Also matches a single slash, since pathlib collapses "//".
_URI_IN_TEXT = re.compile(r"(?<![\w+.-])(?P<scheme>[a-zA-Z][\w+.-]+):(?P<slashes>//?)(?P<rest>[^\s'\"]+)")
_PLAIN_BUCKET = re.compile(r"(s3a?|gs|gcs)://[\w.-]+(/[^?]*)?")


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", location) is not None


def is_shared(location: str) -> bool:
    """Return whether every node of a cluster can reach a location, which holds for any URI other than `file:`."""
    return is_uri(location) and not location.lower().startswith("file:")


def absolute(location: str, base: Path = Path()) -> str:
    """Make a local path absolute, since Ray's processes have other working directories. A URI is unchanged."""
    return location if is_uri(location) else os.path.normpath((base / os.path.expanduser(location)).absolute())  # noqa: PTH111


def model_location(name: str, base: Path = Path()) -> str:
    """Return a model's absolute path if `name` is a local folder, and otherwise the Hub name unchanged."""
    folder = absolute(name, base)
    return folder if name and Path(folder).is_dir() else name


def recorded_folder(folder: str, output: str) -> str | None:
    """Return an input folder as the manifest stores it, or None for any URI but a plain bucket path.

    A local folder is stored relative to a local output, so that the two can be moved together.
    """
    if is_uri(folder):
        return folder if _PLAIN_BUCKET.fullmatch(folder) else None
    return folder if is_uri(output) else os.path.relpath(os.path.realpath(folder), os.path.realpath(output))


def resolved_folder(recorded: str, output: str) -> str | None:
    """Return the location of the input folder that a manifest records. A relative path starts at a local `output`.

    A manifest is untrusted, so any URI but a plain bucket path, such as `s3://bucket/folder`, gives None.
    """
    if is_uri(recorded):
        return recorded if _PLAIN_BUCKET.fullmatch(recorded) else None
    return recorded if is_uri(output) else str(Path(output, recorded).resolve())


def without_secrets(location: str) -> str:
    """Return a path or URI without its credentials and query string, which may hold keys."""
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
