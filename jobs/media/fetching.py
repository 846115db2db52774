"""Images by their URL, which are fetched only from the hosts that are allowed."""

import base64
import functools
import http.client
import io
import re
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit, urlunsplit

from ...params import media
from ...params.errors import InputError
from ..files.paths import is_uri, without_secrets
from .files import shortened

FETCH_SECONDS = 30
"""For all of a fetch: its redirects, its retries and its last byte."""
MAX_REDIRECTS = 5
RETRY_WAITS = (0.25, 1.0)

_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]~"


def fetch(url: str, domains: Collection[str]) -> bytes:
    """Any failure is an InputError, which shows neither the URL's user nor its query."""
    try:
        return _fetch_with_retries(url, domains, time.monotonic() + FETCH_SECONDS)
    except TimeoutError:
        cause = f"it did not arrive within {FETCH_SECONDS:g} seconds"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    except http.client.HTTPException as error:  # Its text may quote the URL.
        cause = f"the exchange with the server failed ({type(error).__name__})"
    shown = re.split("[#;]", without_secrets(url))[0] if is_uri(url) else url.partition("/")[0]
    raise InputError(f"cannot fetch the image {shortened(shown)}: {cause}")


def _fetch_with_retries(url: str, domains: Collection[str], deadline: float) -> bytes:
    for wait in RETRY_WAITS:
        try:
            return _follow(url, domains, deadline)
        except ConnectionError:
            if time.monotonic() + wait >= deadline:
                raise
        time.sleep(wait)
    return _follow(url, domains, deadline)


def _follow(url: str, domains: Collection[str], deadline: float) -> bytes:
    opener = urllib.request.OpenerDirector()  # The default one would follow redirects unchecked, even to FTP.
    for handler in (urllib.request.ProxyHandler(), urllib.request.UnknownHandler(), _Handler(deadline)):
        opener.add_handler(handler)
    for redirects in range(MAX_REDIRECTS + 1):
        request = _checked_request(url, domains, "it redirects to a URL that" if redirects else "it")
        try:
            response = opener.open(request, timeout=_time_left(deadline))
        except urllib.error.URLError as error:
            raise error.reason if isinstance(error.reason, OSError) else error from None
        with response:
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return _read_body(response)
            # The header's bytes were read as Latin-1.
            target = quote(response.headers["Location"], _URL_PUNCTUATION + "#", encoding="latin-1")
        try:
            url = urljoin(url, target)
        except ValueError:
            raise InputError("it redirects to a URL that is not valid") from None
    raise InputError(f"it redirects more than {MAX_REDIRECTS} times")


def _checked_request(url: str, domains: Collection[str], subject: str) -> urllib.request.Request:
    """The URL is put together anew from the host that was checked, so that no other parser can read another."""
    try:
        parts = urlsplit(url)
        host, port = _ascii(parts.hostname or ""), parts.port
        path, query = quote(parts.path, _URL_PUNCTUATION), quote(parts.query, _URL_PUNCTUATION)
    except ValueError:  # Its text may quote a password.
        raise InputError(f"{subject} is not valid") from None
    if parts.scheme not in ("http", "https") or not host:
        raise InputError(f"{subject} is not http or https with a host")
    if host.removesuffix(".") not in map(_ascii, domains):
        raise InputError(f"{subject} has the host {shortened(host)}, which is not in allowed_media_domains")
    address = (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")
    headers = {"User-Agent": "rayform"}
    if parts.username:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
    return urllib.request.Request(urlunsplit((parts.scheme, address, path, query, "")), headers=headers)


def _ascii(host: str) -> str:
    return host.encode("idna").decode()


def _read_body(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        kind = ConnectionError if response.status in _PASSING_STATUSES else ValueError
        raise kind(f"the server answered {response.status} {http.client.responses.get(response.status, '')}".strip())
    media.check_file_size(response.length or 0)
    body = io.BytesIO()
    while chunk := response.read(2**18):
        body.write(chunk)
        media.check_file_size(body.tell())
    if response.length:
        raise ConnectionError(f"the server stopped {response.length} bytes before its end")
    return body.getvalue()


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class _Handler(urllib.request.AbstractHTTPHandler):
    """A socket's timeout starts anew with each byte, so a server that drips could hold a plain fetch for ever."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(functools.partial(self._connection, http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(functools.partial(self._connection, http.client.HTTPSConnection, context=_tls()), request)

    def _connection(self, kind: Any, host: str, **options: Any) -> Any:
        connection = kind(host, **options)
        connection.response_class = self._response
        return connection

    def _response(self, sock: socket.socket, *arguments: Any, **options: Any) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(sock, *arguments, **options)
        response.fp = io.BufferedReader(_TimedStream(sock, response.fp.detach(), self._deadline))
        return response


class _TimedStream(io.RawIOBase):
    def __init__(self, sock: socket.socket, stream: Any, deadline: float) -> None:
        self._socket, self._stream, self._deadline = sock, stream, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._socket.settimeout(_time_left(self._deadline))
        return int(self._stream.readinto(buffer))

    def close(self) -> None:
        self._stream.close()
        super().close()


@functools.cache  # Loading the certificates takes longer than most fetches.
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
