"""Hub ids, against a small Hub on the loopback interface."""

import functools
import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

import jaxllm
from tests import models
from tests.checkpoint.test_quantize import assert_equal

COMMIT = "c0" * 20
FILES = {path.name: path.read_bytes() for path in (models.REFERENCE / "models/llama3").iterdir()}
FILES |= {"pytorch_model.bin": b"x", "consolidated.safetensors": b"x", "onnx/model.onnx": b"x"}
FILES |= {
    f"small/{path.name}": path.read_bytes() for path in (models.REFERENCE / "models/tied").iterdir()
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        status, code, body = 200, "", b""
        if self.server.failures:
            status = self.server.failures.pop()
        elif "/typo" in path:
            status, code = 404, "RepoNotFound"
        elif "/v9" in path:
            status, code = 404, "RevisionNotFound"
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(x), "oid": n} for n, x in FILES.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/models/"):
            body = json.dumps({"id": "me/tiny", "sha": COMMIT}).encode()
        elif "/gated/" in path or self.server.gated:
            status, code = 403, "GatedRepo"
        elif (name := path.split("/", 5)[-1]) in FILES:
            self.server.fetched.add(name)
            body = FILES[name]
        else:
            status, code = 404, "EntryNotFound"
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
def hub(monkeypatch, tmp_path):
    """`failures` holds the statuses of its next answers."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.failures, server.cache = set(), [], tmp_path / "hub"
        server.gated = False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(server.cache),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def kind(source="me/tiny", **options):
    return jaxllm.load(source, **options).config.rope.rope_type


def cached(hub, name):
    return hub.cache / "models--me--tiny/snapshots" / COMMIT / name


def test_online_and_offline(hub):
    assert kind() == kind(revision="v1") == "llama3"
    assert hub.fetched == {"config.json", "generation_config.json", "model.safetensors"}
    constants.HF_HUB_OFFLINE = True
    assert kind() == kind(revision="v1") == "llama3"
    with pytest.raises(OSError, match="HF_HUB_OFFLINE is set"):
        kind("me/other")


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("me/typo", None, "check the spelling"),
        ("me/gated", None, "is gated: accept its licence"),
        ("me/tiny", "v9", "no branch, tag or commit 'v9'"),
    ],
)
def test_what_the_hub_does_not_have(hub, source, revision, message):
    with pytest.raises(OSError, match=message):
        kind(source, revision=revision)


@pytest.mark.parametrize("status", [401, 403, 404, 429, 503])
def test_a_cached_model_loads_whatever_the_hub_answers(hub, status):
    kind()
    hub.failures = [status] * 99
    assert kind() == "llama3"
    assert len(hub.failures) == 98  # it did not wait to ask again


def test_a_new_commit_is_taken_unless_it_is_gated(hub, monkeypatch):
    kind()
    monkeypatch.setitem(globals(), "COMMIT", "d1" * 20)
    for name in ("config.json", "model.safetensors"):
        monkeypatch.setitem(FILES, name, FILES[f"small/{name}"])
    for hub.gated, expected in ((True, "llama3"), (False, "default")):
        for constants.HF_HUB_OFFLINE in (False, True):
            assert kind() == expected


@pytest.mark.parametrize("name", ["format_2", "research"])
def test_a_converted_folder_or_an_adapter_loads_offline(hub, monkeypatch, name):
    for path in (models.REFERENCE / name).iterdir():
        monkeypatch.setitem(FILES, f"own/{path.name}", path.read_bytes())
    load = jaxllm.load
    if name == "research":
        load = functools.partial(jaxllm.lora.load, models.reference("qwen2")[0])
    for constants.HF_HUB_OFFLINE in (False, True):
        assert_equal(load("me/tiny", subfolder="own"), load(models.REFERENCE / name))


def test_a_repository_without_a_config_says_what_it_holds(hub, monkeypatch):
    monkeypatch.delitem(FILES, "config.json")
    with pytest.raises(FileNotFoundError, match="pass subfolder='small'"):
        kind()


def test_what_transformers_cached_of_a_gated_model_is_complete(hub, monkeypatch):
    for name, content in (models.byte_tokenizer().files | {"tokenizer.model": b"x"}).items():
        monkeypatch.setitem(FILES, name, content)
    for name in FILES.keys() - {"tokenizer.model"}:
        huggingface_hub.hf_hub_download("me/tiny", name)
    constants.HF_HUB_OFFLINE = True
    with pytest.warns(UserWarning, match="whether me/tiny has a chat_template.jinja"):
        assert kind() == "llama3"
    hub.gated = True
    for constants.HF_HUB_OFFLINE in (False, True):
        assert jaxllm.load("me/tiny").tokenizer == models.byte_tokenizer()


@pytest.mark.filterwarnings("error")
def test_what_version_0_2_cached_loads_offline(hub, monkeypatch):
    """Only its list of files says that the repository has no generation config or template."""
    monkeypatch.delitem(FILES, "generation_config.json")
    for name, content in models.byte_tokenizer().files.items():
        monkeypatch.setitem(FILES, name, content)
    for name in FILES:
        huggingface_hub.hf_hub_download("me/tiny", name)
    root = constants.HF_ASSETS_CACHE
    assets = huggingface_hub.cached_assets_path("jaxllm", "me/tiny", COMMIT, assets_dir=root)
    (assets / "files.json").write_text(json.dumps(list(FILES)))
    constants.HF_HUB_OFFLINE = True
    assert jaxllm.load("me/tiny").tokenizer == models.byte_tokenizer()


def test_a_busy_hub_is_asked_again(hub):
    hub.failures = [429, 503]
    assert kind() == "llama3"


@pytest.mark.parametrize("by_jaxllm", [True, False])
def test_an_interrupted_download_is_an_error_offline(hub, by_jaxllm):
    if by_jaxllm:
        kind()
        cached(hub, "generation_config.json").unlink()
    else:
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download("me/tiny", name)
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(OSError, match=r"lacks generation_config\.json, and HF_HUB_OFFLINE"):
        kind()
    constants.HF_HUB_OFFLINE = False
    assert kind() == "llama3"


def test_a_template_that_was_never_downloaded_is_an_error_offline(hub, monkeypatch):
    monkeypatch.setitem(FILES, "chat_template.jinja", b"text")
    kind()
    cached(hub, "chat_template.jinja").unlink()
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(OSError, match=r"lacks chat_template\.jinja"):
        kind()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_damaged_file_comes_with_the_command_that_mends_it(hub, name):
    kind()
    cached(hub, name).write_bytes(FILES[name][:-9])
    with pytest.raises(ValueError, match=f"hf download me/tiny {name} .* --force-download"):
        kind()


def test_a_batch_job_is_not_resumed_at_a_revision_with_other_files(hub, cli, tmp_path, monkeypatch):
    (tmp_path / "in").write_text("not a row")
    command = ["batch", "me/tiny", tmp_path / "in", "-o", tmp_path / "out", "--resume"]
    assert cli(*command).status == cli(*command, "--revision", "v1").status == 1
    monkeypatch.setitem(globals(), "COMMIT", "d1" * 20)
    monkeypatch.setitem(FILES, "generation_config.json", b'{"top_k": 3}')
    assert cli(*command, "--revision", "v2").status == 2


def test_a_subfolder(hub):
    assert jaxllm.load("me/tiny", subfolder="small").config.tie_word_embeddings
    assert all(name.startswith("small/") for name in hub.fetched)
    constants.HF_HUB_OFFLINE = True
    assert jaxllm.load("me/tiny", subfolder="small/").config.tie_word_embeddings
