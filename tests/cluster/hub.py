"""A Hugging Face Hub on loopback, which records the tokens that it is shown."""

import contextlib
import http.server
import threading


class Hub(http.server.BaseHTTPRequestHandler):
    """Every file of every model is `{}`, at the commit that its server has for the model."""

    def do_HEAD(self):
        self.server.tokens.add(self.headers["Authorization"])
        commit = self.server.commits.get("/".join(self.path.split("/")[1:3]))
        self.send_response(200 if commit else 404)
        headers = {"X-Repo-Commit": commit, "ETag": '"e"'} if commit else {"X-Error-Code": "RepoNotFound"}
        for name, value in (headers | {"Content-Length": "2"}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_hub(monkeypatch, tmp_path):
    """Ray is up already, so workers learn of it only through `secrets`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.tokens = {}, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_hush",
        }
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()
