"""Fetches images by URL, only from the allowed hosts."""

import asyncio
import http.client
import urllib.request
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from ...params import media
from ...params.errors import InputError
from ..files.paths import is_uri, without_secrets
from .files import shortened

FETCH_SECONDS = 30
"""The time limit of a whole download, including redirects and retries."""
MAX_REDIRECTS = 5
RETRY_WAITS = (0.25, 1.0)

_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]~"


def fetch(url: str, domains: Collection[str]) -> bytes:
    """Download `url` if its host is in `domains`. Errors are InputErrors that omit the URL's credentials and query."""
    try:
        with ThreadPoolExecutor(1) as thread:  # In a notebook, this thread has an event loop already.
            return thread.submit(asyncio.run, _fetch(url, domains)).result()
    except TimeoutError:
        cause = f"it did not arrive within {FETCH_SECONDS:g} seconds"
    except aiohttp.ClientPayloadError:
        cause = "the server stopped sending it before its end"
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    except (aiohttp.ClientError, ValueError) as error:  # Its text may quote the URL.
        cause = f"the exchange with the server failed ({type(error).__name__})"
    shown = without_secrets(url) if is_uri(url) else url.partition("/")[0]
    raise InputError(f"cannot fetch the image {shortened(shown)}: {cause}")


async def _fetch(url: str, domains: Collection[str]) -> bytes:
    async with asyncio.timeout(FETCH_SECONDS), aiohttp.ClientSession(headers={"User-Agent": "rayform"}) as session:
        for wait in RETRY_WAITS:
            with suppress(ConnectionError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                return await _follow(session, url, domains)
            await asyncio.sleep(wait)
        return await _follow(session, url, domains)


async def _follow(session: aiohttp.ClientSession, url: str, domains: Collection[str]) -> bytes:
    target = ""
    for redirects in range(MAX_REDIRECTS + 1):
        checked = _checked(url, target, domains, "it redirects to a URL that" if redirects else "it")
        # Not aiohttp's trust_env, which would also send the passwords in ~/.netrc.
        is_direct = urllib.request.proxy_bypass(checked.host_port_subcomponent or "")
        proxy = None if is_direct else urllib.request.getproxies().get(checked.scheme)
        async with session.get(checked, allow_redirects=False, proxy=proxy) as response:
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return await _read_body(response)
            url, target = str(checked), response.headers["Location"]
    raise InputError(f"it redirects more than {MAX_REDIRECTS} times")


def _checked(base: str, target: str, domains: Collection[str], subject: str) -> URL:
    """Resolve a redirect and check its host. Percent-escapes are kept as they are, since signed URLs depend on them."""
    try:
        parts = urlsplit(urljoin(base, target))
        path, query = (quote(part, _URL_PUNCTUATION, errors="surrogateescape") for part in (parts.path, parts.query))
        authority = URL(f"//{parts.netloc}").raw_authority
        url = URL.build(scheme=parts.scheme, authority=authority, path=path, query_string=query, encoded=True)
    except ValueError:  # Its text may quote a password.
        raise InputError(f"{subject} is not valid") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise InputError(f"{subject} is not http or https with a host")
    if url.raw_host.removesuffix(".") not in {URL.build(host=domain).raw_host for domain in domains}:
        raise InputError(f"{subject} has the host {shortened(url.raw_host)}, which is not in allowed_media_domains")
    return url


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        kind = ConnectionError if response.status in _TRANSIENT_STATUSES else InputError
        raise kind(f"the server answered {response.status} {http.client.responses.get(response.status, '')}".strip())
    media.check_file_size(response.content_length or 0)
    body = bytearray()
    async for chunk in response.content.iter_chunked(2**18):
        body += chunk
        media.check_file_size(len(body))
    return bytes(body)
