"""A model's files, from a Hub on loopback that can fail for some of them."""

import hashlib
import http.server
import json
import pickle
import threading
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import constants, snapshot_download

from rayform import EngineArgs
from rayform.actors.activity import _downloaded_bytes
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.cluster.runtime.secrets import Secrets
from rayform.params.config import EngineConfig
from tests.actors.engine.support import complete, save_tiny, small_tokenizer, start

COMMIT = "1234abcd" * 5


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        file = self.server.folder / name
        self.server.authorizations.add(self.headers["Authorization"])
        status = 504 if name == self.server.failing else 200 if file.is_file() else 404
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 200 or (status == 404 and not self.server.is_mirror):
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header(
                *(("ETag", f'"{hashlib.sha1(content).hexdigest()}"') if content else ("X-Error-Code", "EntryNotFound"))
            )
        self.end_headers()
        return content

    def do_GET(self):
        if "/tree/" not in self.path:
            self.wfile.write(self.do_HEAD())
            return
        files = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40}
            for file in self.server.folder.iterdir()
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = Path(save_tiny(tmp_path / "model"))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failing, server.is_mirror = folder, None, False
        server.authorizations = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        monkeypatch.setattr("transformers.tokenization_utils_base.list_repo_templates", lambda *_, **__: [])
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_an_outage_is_no_absence(hub, name):
    config, hub.failing = EngineConfig(model="some/model", revision=COMMIT), name
    with pytest.raises(ValueError, match=f"did not provide {name}"):
        Checkpoint(config)
    hub.failing = None
    checkpoint = Checkpoint(config)
    assert (checkpoint.end_tokens, checkpoint.tokenizer.chat_template) == ([2, 7], small_tokenizer().chat_template)


def test_a_model_that_was_downloaded_whole_needs_no_hub(hub):
    snapshot_download("some/model", revision=COMMIT)
    hub.failing = "special_tokens_map.json"
    assert Checkpoint(EngineConfig(model="some/model", revision=COMMIT)).end_tokens == [2, 7]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_file_that_the_model_lacks_is_no_error(hub, is_mirror):
    hub.is_mirror = is_mirror
    (hub.folder / "generation_config.json").unlink()
    assert Checkpoint(EngineConfig(model="some/model", revision=COMMIT)).end_tokens == [2]
    assert complete(start("some/model", revision=COMMIT), "yes").valid


def test_download_dir_holds_the_weights(hub, tmp_path):
    assert complete(start("some/model", revision=COMMIT, download_dir=tmp_path / "weights"), "yes").valid
    assert [file.parts[len(tmp_path.parts)] for file in tmp_path.glob("*/models--*/**/*.safetensors")] == ["weights"]
    # A replica that waits for another's download must not look as if it hung.
    config = EngineConfig(model="some/model", download_dir=tmp_path / "weights")
    assert _downloaded_bytes(config) >= (hub.folder / "model.safetensors").stat().st_size


def test_hf_token_reaches_the_hub_and_stays_out_of_the_config(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_earlier")
    arguments = EngineArgs("some/model", revision=COMMIT, hf_token="hf_private")
    config = EngineConfig.from_arguments(**vars(arguments))
    Checkpoint(config)
    assert hub.authorizations == {"Bearer hf_private"}
    assert Secrets.read(config.secrets).variables == {"HF_TOKEN": "hf_private"}
    assert "private" not in f"{arguments} {config} {msgspec.to_builtins(config)} {pickle.dumps(config)}"
    with pytest.raises(ValueError, match="hf_token must be") as refusal:
        EngineConfig(model="m", hf_token="hf_private token")
    assert "private" not in str(refusal.value)
