"""Hub ids, against a small Hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from tests import models

COMMIT = "c0" * 20
FILES = {path.name: path.read_bytes() for path in (models.REFERENCE / "models/llama3").iterdir()}
FILES |= {"pytorch_model.bin": b"x", "consolidated.safetensors": b"x", "onnx/model.onnx": b"x"}
LOAD = """
import sys, jaxllm
for name in sys.argv[1:]:
    source, _, revision = name.partition("@")
    try:
        print(jaxllm.load(source, revision=revision or None).config.rope.rope_type)
    except OSError as error:
        print(repr(error))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        status, code, body = 200, "", b""
        if "/typo" in path:
            status, code = 404, "RepoNotFound"
        elif "/v9" in path:
            status, code = 404, "RevisionNotFound"
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "me/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        elif "/gated/" in path:
            status, code = 403, "GatedRepo"
        elif (name := path.split("/", 5)[-1]) in FILES:
            self.server.fetched.add(name)
            body = FILES[name]
        else:
            status = 404
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_online_and_offline(hub, tmp_path):
    def load(*names, offline="0"):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        env |= {"HF_HUB_OFFLINE": offline, "HF_HUB_DISABLE_TELEMETRY": "1", "JAX_PLATFORMS": "cpu"}
        out = subprocess.check_output([sys.executable, "-c", LOAD, *names], env=env, text=True)
        return out.splitlines()

    main, tagged, typo, gated, revision = load(
        "me/tiny", "me/tiny@v1", "me/typo", "me/gated", "me/tiny@v9"
    )
    assert main == tagged == "llama3"
    assert hub.fetched == {"config.json", "generation_config.json", "model.safetensors"}
    assert "check the spelling" in typo
    assert "is gated: accept its licence" in gated
    assert "no branch, tag or commit 'v9'" in revision

    main, tagged, absent = load("me/tiny", "me/tiny@v1", "me/other", offline="1")
    assert main == tagged == "llama3"
    assert "HF_HUB_OFFLINE is set" in absent
