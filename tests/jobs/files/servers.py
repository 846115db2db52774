"""Object stores on loopback: moto's S3, a small GCS, and a proxy that makes either one flaky."""

import http.client
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import PIPE
from urllib.parse import parse_qsl, unquote, urlsplit

RESET, CUT_SHORT = "reset", "cut short"
_S3_CODES = {403: "AccessDenied", 429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.answer
        raise AttributeError(name)

    def handle(self):
        with suppress(ConnectionError):  # A client may hang up once it has read enough.
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def _serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def flaky_proxy(port):
    """Its `fault(method, path)` gives a status, RESET, CUT_SHORT or None. Its `requests` lists what came."""
    return _serving(_Proxy, target=port, fault=lambda method, path: None, requests=[], refuses_copies=False)


class _Proxy(_Handler):
    def answer(self):
        body, fault = self.body(), self.server.fault(self.command, self.path)
        self.server.requests.append((self.command, self.path))
        if self.server.refuses_copies and "x-amz-copy-source" in self.headers:  # As S3 does above 5 GB.
            fault = 403
        if fault == RESET:
            self.close_connection = True
        elif isinstance(fault, int):
            self.reply(fault, f"<Error><Code>{_S3_CODES[fault]}</Code></Error>".encode() * (fault in _S3_CODES))
        else:
            store = http.client.HTTPConnection("127.0.0.1", self.server.target)
            headers = {name: value for name, value in self.headers.items() if name.lower() != "transfer-encoding"}
            store.request(self.command, self.path, body, headers)
            response = store.getresponse()
            content = response.read()
            store.close()
            self.close_connection = fault == CUT_SHORT
            kept = {name.title(): value for name, value in response.getheaders() if name != "Connection"}
            self.reply(response.status, content[: len(content) // 2] if fault else content, kept)


def once(faults):
    """A proxy's `fault` that spends each of `faults` on the first request whose method and path hold its key."""
    return lambda method, path: next((faults.pop(key) for key in list(faults) if key in f"{method} {path}"), None)


class Gcs:
    """A flaky GCS with one bucket. It has a process of its own, since pyarrow holds the GIL as it opens a download."""

    def __init__(self):
        self._process = subprocess.Popen([sys.executable, __file__], stdin=PIPE, stdout=PIPE, text=True)
        self._port = int(self._process.stdout.readline())

    def uri(self, path):
        return f"gs://anonymous@bucket/{path}?scheme=http&endpoint_override=127.0.0.1:{self._port}"

    def plan_faults(self, faults):
        """Takes those of `once`, and returns the earlier ones that were never spent."""
        print(json.dumps(faults), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


class _Gcs(_Handler):
    """As much of the JSON API as Arrow needs to read, write, move and delete."""

    def answer(self):
        url, body, objects = urlsplit(self.path), self.body(), self.server.objects
        query = dict(parse_qsl(url.query))
        match self.command, [unquote(part) for part in url.path.split("/")[1:]]:
            case "POST", ["upload", *_]:
                name = query.get("name") or json.loads(body)["name"]
                self.reply(200, headers={"Location": f"http://{self.headers['Host']}/session/{name.encode().hex()}"})
            case "PUT", ["session", _] if self.headers["Content-Range"] == "bytes */*":  # How much has arrived?
                self.reply(308)
            case "PUT", ["session", session]:
                name = bytes.fromhex(session).decode()
                objects[name] = body
                self.send_json(self.described(name))
            case "GET", [_, _, "b", bucket]:
                self.send_json({"name": bucket})
            case "GET", [_, _, "b", _, "o"]:
                names = sorted(name for name in objects if name.startswith(query.get("prefix", "")))
                self.send_json({"items": [self.described(name) for name in names]})
            case _, [_, _, "b", _, "o", name, *_] if name not in objects:
                self.reply(404)
            case "GET", [_, _, "b", _, "o", name] if query.get("alt") == "media":
                first, _, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")
                content = objects[name][int(first) : int(last) + 1 if last else None]
                span = f"bytes {first}-{int(first) + len(content) - 1}/{len(objects[name])}"
                self.reply(206, content, {"Content-Range": span, "x-goog-generation": 1})
            case "GET", [_, _, "b", _, "o", name]:
                self.send_json(self.described(name))
            case "POST", [_, _, "b", _, "o", name, "rewriteTo", "b", _, "o", copy]:
                objects[copy] = objects[name]
                self.send_json({"done": True, "resource": self.described(copy)})
            case "DELETE", [_, _, "b", _, "o", name]:
                del objects[name]
                self.reply(204)
            case _:
                self.reply(400)

    def described(self, name):
        return {"bucket": "bucket", "name": name, "size": str(len(self.server.objects[name])), "generation": "1"}

    def send_json(self, value):
        self.reply(200, json.dumps(value).encode())


if __name__ == "__main__":
    with _serving(_Gcs, objects={}) as gcs, flaky_proxy(gcs.server_port) as proxy:
        print(proxy.server_port, flush=True)
        planned = {}
        for line in sys.stdin:
            unspent, planned = planned, json.loads(line)
            proxy.fault = once(planned)
            print(json.dumps(unspent), flush=True)
