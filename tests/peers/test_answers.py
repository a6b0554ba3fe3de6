"""What a peer's process says where it cannot run."""

import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from gradgate.parity.bench.peer_table import PEERS
from gradgate.parity.bench.workloads import WORKLOADS
from gradgate.parity.peers import process


def test_without_pytorch_or_a_gpu_the_answer_is_one_line_with_the_cause(pytestconfig):
    spec = {"kind": "wkv", "B": 1, "T": 16, "H": 1, "steps": 1}
    output = subprocess.check_output(
        [sys.executable, "-m", "gradgate.parity.peers.pytorch", json.dumps(spec)],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    (line,) = output.splitlines()
    cause = "finds no GPU." if find_spec("torch") else "install the `peers` extra."
    assert json.loads(line)["error"].endswith(cause)


@pytest.fixture
def ask(monkeypatch, capsys):
    """Return a function that gives a peer's answer, from a process with an empty environment."""
    monkeypatch.setattr(os, "environ", {})

    def ask(peer, workload):
        module = import_module(f"{PEERS[peer].module}.__main__")
        module.main(WORKLOADS[workload].peer_spec() | {"peer": peer})
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.mark.parametrize(
    ("peer", "workload", "message"),
    [
        ("unsloth", "qwen3-4b-qlora", "unsloth, bitsandbytes; install the `lora-peers`"),
        ("peft-liger", "qwen3.5-4b-lora", "liger_kernel, fla; install the `lora-peers`"),
        ("peft-liger", "gemma3-4b-lora", "liger_kernel; install the `lora-peers`"),
        ("fla", "deltanet-2k", "fla; install the `delta-peers`"),
        ("fla-tilelang", "wkv7-wide", "fla; install the `delta-peers`"),
        ("compile-liger", "qwen3-0.6b", "liger_kernel; install the `compiled-peers`"),
    ],
)
def test_a_peer_names_the_packages_that_it_lacks(ask, monkeypatch, peer, workload, message):
    lacking = "unsloth", "bitsandbytes", "liger_kernel", "fla"
    monkeypatch.setattr(process, "find_spec", lambda name: name not in lacking)
    assert ask(peer, workload) == {"error": f"It lacks {message} extra."}


def test_a_peer_that_no_extra_brings_says_where_it_is(ask, monkeypatch, tmp_path):
    monkeypatch.setattr(process, "find_spec", lambda name: name not in ("flash_moba", "ninja"))
    assert "github.com/mit-han-lab/flash-moba" in ask("flash-moba", "moba-flash")["error"]
    assert ask("rwkv-lm-wkv", "wkv7-wide")["error"].startswith("Set GRADGATE_RWKV_LM to")
    os.environ["GRADGATE_RWKV_LM"] = str(tmp_path)
    assert ask("rwkv-lm", "rwkv7-0.1b")["error"].startswith("Set GRADGATE_RWKV_LM to")
    (model := tmp_path / "RWKV-v7/train_temp/src/model.py").parent.mkdir(parents=True)
    model.touch()
    assert ask("rwkv-lm", "rwkv7-0.1b")["error"].endswith("ninja; install the `rwkv-peers` extra.")


def test_a_lora_peer_runs_offline_and_answers_a_failure_with_its_cause(ask, monkeypatch):
    def fail(*_):
        print("A banner")
        raise RuntimeError(f"HF_HUB_OFFLINE is {os.environ['HF_HUB_OFFLINE']}.\nSome advice.")

    monkeypatch.setattr(process, "answer", fail)
    assert ask("peft", "qwen3-4b-lora") == {"error": "RuntimeError: HF_HUB_OFFLINE is 1."}


@pytest.mark.parametrize(
    ("peer", "workload", "variable", "setting"),
    [
        ("unsloth", "qwen3-4b-qlora-short", "UNSLOTH_BLOCK_CUDAGRAPHS", "1"),
        ("unsloth", "qwen3-4b-qlora", "UNSLOTH_BLOCK_CUDAGRAPHS", None),
        ("unsloth", "qwen3.5-4b-lora", "UNSLOTH_GDN_BACKEND", ""),
        ("unsloth-qla", "qwen3.5-4b-lora", "UNSLOTH_GDN_BACKEND", "flashqla"),
        ("fla", "deltanet-2k", "FLA_FLASH_QLA", "0"),
        ("fla", "wkv7-wide", "FLA_TILELANG", "0"),
        ("fla-tilelang", "wkv7-wide", "FLA_TILELANG", "1"),
    ],
)
def test_a_peer_has_its_settings_before_it_is_imported(
    ask, monkeypatch, peer, workload, variable, setting
):
    monkeypatch.setattr(process, "answer", lambda *_: [os.environ.get(variable)])
    assert ask(peer, workload) == [setting]
