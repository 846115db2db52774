"""URLs, against a server on loopback. It is allowed as 127.0.0.1, and refused under its other name, localhost."""

import asyncio
import contextlib
import socket
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from rayform.jobs.media import fetching
from rayform.params import media
from tests.jobs.media.support import PNG, reader

OK = b"HTTP/1.0 200 OK\r\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        route, _, query = self.path[1:].partition("?")
        answers = {
            "to": f"HTTP/1.0 302 Found\r\nLocation: {unquote(query)}\r\n\r\n".encode(),
            "loop": b"HTTP/1.0 307 Again\r\nLocation: /loop\r\n\r\n",
            "gone": b"HTTP/1.0 404 hush\r\n\r\n",
            "busy": b"HTTP/1.0 503 Busy\r\n\r\n" if len(self.server.seen) < 3 else OK + b"\r\n" + PNG,
            "short": OK + b"Content-Length: 5000\r\n\r\n" + PNG,
            "declared": OK + b"Content-Length: 999999999999\r\n\r\n",
            "chunked": OK + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(PNG), PNG),
            "garbled": b"hush\r\n\r\n",
            "slow-header": OK + b"X: ",
        }
        with contextlib.suppress(OSError):
            self.wfile.write(answers.get(route, OK + b"\r\n" + PNG))
            while route in ("slow-header", "slow-body", "endless"):
                self.wfile.write(b"a" * (2**18 if route == "endless" else 1))
                time.sleep(0.01)


@pytest.fixture
def server(monkeypatch):
    """Its `lookups` are the hosts that were sought. A test fails rather than seek any but the server's own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lookups, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        look_up = socket.getaddrinfo

        def guarded(host, port, *arguments, **options):
            server.lookups.append(host)
            if (host, port) != server.server_address:
                pytest.fail(f"{host} was looked up")
            return look_up(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", guarded)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(fetching, "RETRY_WAITS", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(url):
    return reader(allowed_media_domains=["127.0.0.1"]).read(url)


@pytest.mark.parametrize("path", ["a.png", "é b.png?q=é b#top", "chunked", "busy", "to?/to?a.png"])
def test_an_allowed_url_is_fetched(server, path):
    assert fetch(f"{server.url}/{path}") == [PNG]


def test_a_fetch_works_inside_a_notebooks_event_loop(server):
    async def cell():
        return fetch(f"{server.url}/a.png")

    assert asyncio.run(cell()) == [PNG]


def test_the_environments_proxy_is_used(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.url)
    assert fetch(f"{server.url}/a.png") == [PNG]
    assert server.seen == [(f"{server.url}/a.png", None)]


def test_a_url_that_rows_share_is_fetched_once_with_its_query_as_it_is(server):
    assert fetch([f"{server.url}/a%2Fb.png?sig=a%2Bb+c=/"] * 3) == [PNG] * 3
    assert server.seen == [("/a%2Fb.png?sig=a%2Bb+c=/", None)]


def test_other_hosts_are_refused_before_any_lookup(server):
    port = server.server_port
    with pytest.raises(ValueError, match=r"the host '127.0.0.1', which is not in allowed_media_domains"):
        reader().read(f"{server.url}/a.png")
    for host in ("localhost", "LOCALHOST.", "127.0.0.1@localhost", "127.0.0.1.localhost"):
        with pytest.raises(ValueError, match="not in allowed_media_domains"):
            fetch(f"http://{host}:{port}/a.png")
    assert server.lookups == server.seen == []


def test_each_redirect_is_checked_before_any_lookup(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    causes = {
        f"http://localhost:{server.server_port}/a.png": "has the host 'localhost', which is not in",
        f"//localhost:{server.server_port}/a.png": "has the host 'localhost', which is not in",
        (tmp_path / "a.png").as_uri(): "is not http or https",
    }
    for target, cause in causes.items():
        with pytest.raises(ValueError, match=f"it redirects to a URL that {cause}"):
            fetch(f"{server.url}/to?/to?{quote(target)}")
    assert set(server.lookups) <= {"127.0.0.1"} and len(server.seen) == 6


def test_a_password_goes_only_to_its_own_url(server):
    fetch(f"{server.url.replace('//', '//a:b@')}/to?{server.url}/a.png")
    assert [authorization for _, authorization in server.seen] == ["Basic YTpi", None]


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("gone", "the server answered 404 Not Found"),
        ("loop", "it redirects more than 5 times"),
        ("short", "the server stopped .* before its end"),
        ("declared", "the image is larger than the limit of 1 MiB"),
        ("endless", "the image is larger than the limit of 1 MiB"),
        ("garbled", "the exchange with the server failed"),
        ("slow-header", "it did not arrive within 0.2 seconds"),
        ("slow-body", "it did not arrive within 0.2 seconds"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(server, monkeypatch, route, cause):
    monkeypatch.setattr(media, "MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.2 if route.startswith("slow") else 30)
    url = f"{server.url.replace('//', '//hush:hush@')}/{route}?hush#hush"
    with pytest.raises(ValueError, match=f"^cannot fetch the image '{server.url}/{route}': {cause}") as caught:
        fetch(url)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("start", ["http://a:hush/hush@", "http:/a:hush@", "http://a:hush#hush@", "http://a:[hush]@"])
def test_a_url_that_is_not_valid_shows_no_secret(server, start):
    with pytest.raises(ValueError, match="it is not") as caught:
        fetch(f"{start}127.0.0.1:{server.server_port}/a.png?key=hush")
    assert "hush" not in str(caught.value) and not server.lookups
