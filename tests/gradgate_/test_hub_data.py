"""Data sets by their names on the Hub, through the real clients and a stand-in on loopback."""

import hashlib
import json
import socket
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest

import gradgate
from gradgate.training.planning.real_case import real_case
from tests.gradgate_.runs import outcome

FIRST, LATER = "a" * 40, "b" * 40
CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: en.jsonl}]
- config_name: de
  data_files: [{split: train_sft, path: de.jsonl}, {split: test_sft, path: en.jsonl}]
---
"""


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


SPLITS = {"validation.jsonl": lines("valid"), "test.jsonl": lines("tested")}
REPOSITORIES = {
    "me/set": {
        FIRST: SPLITS | {"train.jsonl": lines("one", "two", "three", "four")},
        LATER: SPLITS | {"train.jsonl": lines("new", "rows")},
    },
    "me/both": {FIRST: {"README.md": CARD, "en.jsonl": lines("yes"), "de.jsonl": lines("ja")}},
    "me/script": {FIRST: {"script.py": "open('ran', 'w')", "train.jsonl": lines("x")}},
    "me/gated": {FIRST: {"train.jsonl": lines("x")}},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets/")
        owner, name, kind, revision, *file = [*path.split("/"), "", "", "", ""]
        repository, file = f"{owner}/{name}", "/".join(filter(None, file))
        commit = self.server.refs.get(revision or "main", revision)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            return self.reply(400)
        if repository not in REPOSITORIES:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if not (files := REPOSITORIES[repository].get(commit)):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if kind in ("", "revision"):
            return self.reply(200, body=json.dumps({"id": repository, "sha": commit}))
        if name == "gated":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if kind in ("tree", "paths-info") and not file:
            listed = [
                {"type": "file", "path": n, "size": len(x), "oid": n} for n, x in files.items()
            ]
            return self.reply(200, body=json.dumps(listed))
        if file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = hashlib.sha256(files[file].encode()).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": tag}, files[file])

    do_HEAD = do_POST = do_GET  # noqa: N815

    def reply(self, status, headers=None, body=""):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture
def hub(tmp_path, monkeypatch, qwen3):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.refs, server.is_down, server.requests = {"main": FIRST, "v2": LATER}, False, 0
    url, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def only_the_stand_in(host, port, *rest, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"Tests do not use the network, but asked for {host}")
        return resolve(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setenv("no_proxy", "*")
    constants, file_url = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
    for module, name, value in (
        (constants, "ENDPOINT", url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + file_url),
        (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (huggingface_hub.hf_api.api, "endpoint", url),
        (datasets.config, "HF_ENDPOINT", url),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
        (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads"),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "HF_DATASETS_DISABLE_PROGRESS_BARS", True),
    ):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(
        sys.modules["datasets.utils.tqdm"], "_hf_datasets_progress_bars_disabled", 1
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def texts(cli, hub):
    def of(name):
        done = cli("data", name, "--model", "qwen3", "--json")
        assert done.status == 0, done.err
        rows = map(json.loads, done.out.splitlines())
        return [bytes(row["input_ids"][:-1]).decode() for row in rows]

    return of


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("hf:me/set", ["one", "two", "three", "four"]),
        ("hf:me/set:test", ["tested"]),
        ("hf:me/set:train[1:3]", ["two", "three"]),
        ("hf:me/set:train[:25%]+validation", ["one", "valid"]),
        ("hf:me/set:train@v2", ["new", "rows"]),
        ("hf:me/both", ["yes"]),
        ("hf:me/both/de:train_sft", ["ja"]),
    ],
)
def test_a_name_gives_its_rows(texts, name, rows):
    assert texts(name) == rows


def test_offline_each_commit_keeps_its_own_rows(hub, texts, cli):
    old = texts("hf:me/set")
    hub.refs["main"] = LATER
    assert texts("hf:me/set") == ["new", "rows"]
    hub.is_down = True
    assert (texts(f"hf:me/set@{FIRST}"), texts("hf:me/set")) == (old, ["new", "rows"])
    assert texts(f"hf:me/set:train[:1]@{FIRST}") == ["one"]
    assert cli("data", f"hf:me/set@{'c' * 40}", "--model", "qwen3").status == 2


def test_a_run_records_the_commit_and_resumes_on_it_without_the_hub(hub, cli):
    Path("recipes").mkdir()
    Path("recipes/a.toml").write_text('data = "hf:me/set"\nmodel = "../qwen3"\nbackend = "cpu"')
    options = {"config": "recipes/a.toml", "steps": 3, "batch_size": 1}
    done = cli("train", "--config", "recipes/a.toml", "--steps=3", "--batch-size=1", "--out=whole")
    assert "Eval   5 tokens to score in 1 example" in done.out
    assert "set-test.arrow, as the test split" in done.err
    config = gradgate.TrainConfig(**options, out="run")
    with pytest.warns(match="test split"), gradgate.Trainer(config) as trainer:
        next(trainer)
    assert tomllib.loads(Path("run/run.toml").read_text())["data"] == [f"hf:me/set@{FIRST}"]

    hub.refs["main"], hub.requests = LATER, 0
    assert cli("train", "--resume", "--out", "run", "--data", "hf:me/set").status == 0
    assert (outcome()[0], hub.requests) == (outcome("whole")[0], 0)


def test_held_out_data_is_the_validation_split_unless_one_is_named(hub, cli, train):
    model = gradgate.load("qwen3", backend="cpu")
    with pytest.warns(match="Passed over"):
        assert model.evaluate("hf:me/set")["tokens"] == len("valid")
    assert model.evaluate(["hf:me/set:test", "hf:me/both"])["tokens"] == len("tested" + "yes")
    done = train("--model=qwen3", "--data", "hf:me/both", "--eval-data", "hf:me/set:test")
    assert "Eval   6 tokens to score" in done.out
    assert f"hf:me/set:test@{FIRST}" in Path("run/run.toml").read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf:set", "hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION]"),
        ("hf:me/set/..", "hf:OWNER/NAME[/SUBSET][:SPLIT][@REVISION]"),
        ("hf:me/none", "not on the Hub; check its spelling, or set HF_TOKEN"),
        ("hf:me/gated", "gated"),
        ("hf:me/set@v9", "no branch, tag or commit v9"),
        ("hf:me/set:dev", "['train', 'validation', 'test']"),
        ("hf:me/set:train[2:2]", "no data"),
        ("hf:me/both/fr", "['en', 'de']"),
        ("hf:me/both/de", "has the splits train_sft, test_sft; name one"),
        ("hf:me/script", "scripts are no longer supported"),
        ("hf:qwen3/folder", "would read the folder"),
    ],
)
def test_what_cannot_be_loaded_is_one_line(hub, cli, name, cause):
    Path("qwen3/folder").mkdir()
    done = cli("data", name + f"@{FIRST}" * ("folder" in name), "--model", "qwen3")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done.err
    assert cause in done.err
    assert not Path("ran").exists()


def test_plan_and_parity_take_a_name(hub, cli):
    assert "It fits" in cli("plan", "--model=qwen3", "--data=hf:me/both", "--card=H100").out
    case = real_case(gradgate.TrainConfig(model="qwen3", data="hf:me/both"))
    assert case.batch.input_ids.tolist() == [[*b"yes"]]


def test_without_the_library_the_extra_is_named(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "install gradgate's extra datasets" in train("--data", "hf:me/set").err
