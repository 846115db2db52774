"""Parses URIs as people type them, with spaces and wildcards in the path, and secrets in the user or the query."""

import re
from typing import NamedTuple, Self
from urllib.parse import quote

_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs")
_USER = re.compile(r"[^/:@?]+:(?P<port>[0-9]+[/?])?[^@]*@(?:[^/?]*@)?|(?P<plain>[^/?]*@)")
_QUERY = re.compile(r"\?(?=[\w.-]+=)")


class Uri(NamedTuple):
    scheme: str
    user: str
    """The user name with its password and the trailing `@`, or empty."""
    place: str
    """The host or bucket, and the path."""
    query: str

    @classmethod
    def parse(cls, location: str) -> Self:
        """Split a URI into its parts. The query starts at a `?` before `name=`; any other `?` or `#` is in the path."""
        scheme, _, rest = location.partition("://")
        scheme, user = scheme.lower(), ""
        # A password may hold a slash, as AWS's often do, so only digits tell a port from it. Buckets have no port.
        if (match := _USER.match(rest)) and (not match["port"] or scheme in _BUCKET_SCHEMES):
            user = match[0]
        place, *query = _QUERY.split(rest.removeprefix(user), maxsplit=1)
        return cls(scheme, user, place, "".join(query))

    @property
    def is_fsspec(self) -> bool:
        """Whether fsspec handles this URI, in which case pyarrow passes it on without percent-decoding."""
        return self.scheme == "hf" or self.scheme.startswith("fsspec+")

    def has_option(self, name: str) -> bool:
        return f"&{name}=" in f"&{self.query}"

    def with_option(self, name: str, value: object) -> Self:
        return self._replace(query=f"{self.query}&{name}={value}".removeprefix("&"))

    def encoded(self) -> str:
        """Return the URI percent-encoded, as pyarrow's strict parser requires."""
        user = self.user and _encoded(self.user[:-1], ":") + "@"
        host, slash, path = self.place.partition("/")
        query = self.query and "?" + _encoded(self.query, "&=:/+,;@?")
        return f"{self.scheme}://{user}{host}{slash}{_encoded(path, '/:')}{query}"


def _encoded(text: str, safe: str) -> str:
    """Percent-encode text. Existing escapes such as `%20` are kept, and any other `%` is encoded."""
    return quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", text), safe + "%")
