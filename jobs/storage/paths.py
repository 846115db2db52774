"""Paths and URIs as users give them."""

import os
import re
from pathlib import Path


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", location) is not None


def absolute(location: str, base: Path = Path()) -> str:
    """Ray's processes do not share this one's working directory."""
    return location if is_uri(location) else os.path.normpath((base / os.path.expanduser(location)).absolute())  # noqa: PTH111


def model_location(name: str, base: Path = Path()) -> str:
    """A folder becomes absolute, and a name on the Hub stays as it is."""
    folder = absolute(name, base)
    return folder if name and Path(folder).is_dir() else name


def without_secrets(location: str) -> str:
    """A URI as messages show it: its user and its query may hold keys."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if is_uri(location) else location
