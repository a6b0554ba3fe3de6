"""What Weights & Biases gets from its real client, offline, and that no tracker stops a run."""

import json
import os
import socket
import struct
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradgate.formats.native import wandb as ours
from gradgate.training import trackers
from gradgate.training.loop import Loop
from tests.gradgate_.runs import metrics

wandb = pytest.importorskip("wandb")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The client is offline, and knows no login. Its server is a socket that never answers."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            monkeypatch.setenv(name, str(tmp_path / name))
        yield
        wandb.teardown()  # so that it reads the environment again


def logged(path):
    """A small log is a header of 7 bytes, and then records, each after a header as long."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, records = path.read_bytes()[7:], []
    while raw:
        _, size, kind = struct.unpack_from("<IHB", raw)
        assert kind == 1  # a whole record
        records.append(Record.FromString(raw[7 : 7 + size]))
        raw = raw[7 + size :]

    def values(items):
        return {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    rows = [values(row.item) | {"step": row.step.num} for row in of("history")]
    return SimpleNamespace(
        run=of("run")[0],
        config=values(of("run")[0].config.update),
        rows=[{key: x for key, x in row.items() if key[0] != "_"} for row in rows],
        status=of("exit")[0].exit_code,
    )


def logs():
    return sorted(Path("run/wandb").glob("offline-run-*/*.wandb"), key=lambda x: x.stat().st_mtime)


def test_it_gets_the_options_and_the_metrics_and_nothing_of_the_users(server, train, tmp_path):
    Path("secret.jsonl").write_text('{"secret q": "2 + 2?", "a": "4"}\n' * 4)
    data = "--data", "secret.jsonl", "--columns", "prompt=secret q,completion=a", "--seq-len", 64
    assert train(*data, "--system", "A secret.", "--lr", 0.02, "--wandb").status == 0
    [path] = logs()
    found, options = logged(path), tomllib.loads(Path("run/run.toml").read_text())
    assert (found.run.project, found.status, found.rows) == ("gradgate", 0, metrics())
    del options["system"], options["columns"], found.config["_wandb"]
    assert found.config == options | {"data": ["(local)"], "lr": 0.02}
    for private in ("secret", str(tmp_path), "step 1/2", sys.executable):
        assert private.encode() not in path.read_bytes()
    assert not found.run.host
    assert not [*path.parent.glob("files/*")]


def test_a_resume_goes_on_in_the_same_run(server, train, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "ours")
    monkeypatch.setenv("WANDB_ENTITY", "team")
    flags, take = ("--steps", 5, "--save-every", 2, "--wandb"), Loop._take
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "_take", lambda t, n, *a: take(t, n, *a) if n < 4 else 1 / 0)
        train(*flags)
    assert train(*flags, "--resume").status == 0
    first, second = map(logged, logs())
    assert first.run.run_id == second.run.run_id
    assert (second.run.project, second.run.entity) == ("ours", "team")
    assert ([row["step"] for row in first.rows], first.status) == ([1, 2, 3], 1)
    assert (second.rows, second.status) == (metrics(), 0)


def test_without_a_login_it_asks_for_none(server, train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    done = train("--wandb")
    assert (done.status, len(metrics())) == (0, 2)
    assert "The run goes on without W&B: Nobody is logged in; run `wandb login`" in done.err


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_hold_the_run(server, train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
    monkeypatch.setattr(ours, "START_S", 1)
    done = train("--wandb")
    assert (done.status, len(metrics())) == (0, 2)
    assert "The run goes on without W&B: " in done.err


def test_without_its_extra_it_is_refused_at_once(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    done = train("--wandb", "--data", "missing.txt")
    assert (done.status, done.out) == (2, "")
    assert "install gradgate's extra wandb" in done.err


@pytest.mark.parametrize(("failing", "steps"), [("start", []), (2, [1]), ("close", [1, 2, 3])])
@pytest.mark.parametrize(("flag", "kind"), [("--wandb", "WandbRun"), ("--tensorboard", "Events")])
def test_a_tracker_that_fails_is_reported_once(train, monkeypatch, flag, kind, failing, steps):
    taken = []

    def reach(place):
        if place == failing:
            raise RuntimeError("No luck.\nMore.")
        return place

    def start(folder):
        reach("start")
        return SimpleNamespace(
            add=lambda row: taken.append(reach(row["step"])), close=lambda failed: reach("close")
        )

    monkeypatch.setattr(trackers, kind, start)
    done = train("--steps", 3, flag)
    assert (done.status, taken, Path("run/step-000003.h5").exists()) == (0, steps, True)
    assert done.err.count("\n") == 1
    assert done.err.endswith(": No luck.\n")
