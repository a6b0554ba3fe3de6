"""Pushing an export with the real huggingface_hub, to a stand-in for the Hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import gradgate
from tests.gradgate_.exports import random_adapter, trained_on_chats
from tests.gradgate_.models import QWEN3
from tests.gradgate_.runs import files

TOKEN, REPOSITORY = "hf_made_up", "me/model"


def answer(hub, path, body):
    """The status and the JSON for a request of a user who has the token."""
    if path == "/api/whoami-v2":
        return 200, {"name": "me", "orgs": [], "auth": {"accessToken": {"role": hub.role}}}
    if path == "/api/validate-yaml":
        return 200, {}
    if path == "/api/repos/create":
        asked, is_new = json.loads(body), hub.private is None
        if is_new:
            hub.private = bool(asked.get("private")) or asked.get("visibility") == "private"
        return 200 if is_new else 409, {"url": f"{hub.url}/{REPOSITORY}"}
    if hub.private is None or not path.startswith(f"/api/models/{REPOSITORY}"):
        return 404, {"error": "Repository not found"}
    if "/preupload/" in path:
        plain = {"uploadMode": "regular", "shouldIgnore": False}
        return 200, {"files": [file | plain for file in json.loads(body)["files"]]}
    if "/commit/" in path:
        if hub.is_full:
            return 403, {"error": "Storage limit reached"}
        sent = [line["value"] for line in map(json.loads, body.splitlines()[1:])]
        hub.files = {file["path"]: base64.b64decode(file["content"]) for file in sent}
        return 200, {"commitUrl": f"{hub.url}/{REPOSITORY}/commit/c", "commitOid": "c"}
    return 200, {"id": REPOSITORY, "private": hub.private}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It has room for one repository, which exists once `private` is not None."""
    hub = SimpleNamespace(private=None, role="write", is_full=False, files={}, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            hub.asked.append(self.path)
            status, content = 401, {"error": "Invalid credentials"}
            if self.headers["Authorization"] == f"Bearer {TOKEN}":
                status, content = answer(hub, self.path, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert huggingface_hub.HfApi().endpoint == hub.url
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield hub
        server.shutdown()


@pytest.fixture
def export(cli, qwen3):
    return lambda *flags: cli("export", "--model", qwen3, "--out", "out", *flags)


def test_nothing_is_sent_unless_it_is_asked_for(hub, export):
    assert (export().status, hub.asked) == (0, [])


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_a_folder_arrives_whole_and_is_private_by_default(hub, export, flags, exists):
    hub.private = not flags if exists else None
    done = export("--push", REPOSITORY, *flags)
    assert done.out.endswith(f"Pushed it to {hub.url}/{REPOSITORY}\n"), done.err
    assert (hub.private, hub.files) == (not flags, files("out"))
    assert "README.md" in hub.files


def test_a_file_arrives_with_its_card_and_modelfile_and_no_other(hub, qwen3, tmp_path):
    (tmp_path / "notes.txt").touch()
    gradgate.load(qwen3, backend="cpu").export(tmp_path / "a.gguf", push=REPOSITORY)
    names = {"a.gguf": "a.gguf", "README.md": "a.gguf.README.md", "Modelfile": "a.gguf.Modelfile"}
    assert hub.files == {name: (tmp_path / local).read_bytes() for name, local in names.items()}


@pytest.mark.parametrize(
    ("state", "token", "flags", "reason"),
    [
        ({}, "", f"--push {REPOSITORY}", "there is no token; log in with"),
        ({}, "hf_wrong", f"--push {REPOSITORY}", "Cannot push to me/model: Invalid"),
        ({"role": "read"}, TOKEN, f"--push {REPOSITORY}", "the token only reads"),
        ({}, TOKEN, "--push other/model", "it does not exist, and the token is for me."),
        ({"private": False}, TOKEN, f"--push {REPOSITORY}", "it is public; add --public"),
        ({"private": True}, TOKEN, f"--push {REPOSITORY} --public", "it is private; make it"),
        ({}, TOKEN, "--push model", "must be spelled OWNER/NAME"),
        ({}, TOKEN, "--public", "needs --push too"),
    ],
)
def test_a_refusal_comes_before_any_reading(hub, cli, monkeypatch, state, token, flags, reason):
    vars(hub).update(state)
    monkeypatch.setenv("HF_TOKEN", token)
    done = cli("export", "--model", "missing.pth", "--out", "out", *flags.split())
    assert (done.status, done.err.count("\n"), hub.private) == (2, 1, state.get("private"))
    assert reason in done.err


def test_a_repository_that_turns_public_during_the_export_gets_nothing(hub, export, monkeypatch):
    monkeypatch.setattr("gradgate.export.run.record_of", lambda *_: setattr(hub, "private", False))
    assert "it is public" in export("--push", REPOSITORY).err
    assert not hub.files


def test_a_failed_upload_leaves_the_export(hub, export):
    hub.is_full = True
    done = export("--push", REPOSITORY)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "out is written" in done.err
    assert "Storage limit reached" in done.err
    assert gradgate.load("out", backend="cpu")


def test_an_adapter_does_not_publish_the_path_of_its_base(hub, export, qwen3, tmp_path):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3)
    done = export("--adapter", adapter, "--format", "peft", "--push", REPOSITORY, "--public")
    assert "would publish the path" in done.err
    assert (hub.private, Path("out").exists()) == (None, False)


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_the_runs_system_prompt_is_in_a_modelfile_that_is_not_public(hub, cli, tmp_path, flags):
    run = trained_on_chats(tmp_path, "--preset", "llama-tiny", "--system", "A secret.")
    assert (
        cli("export", "--model", run, "--out", "a.gguf", "--push", REPOSITORY, *flags).status == 0
    )
    having = [name for name, content in hub.files.items() if b"A secret." in content]
    assert having == ([] if flags else ["Modelfile"])
