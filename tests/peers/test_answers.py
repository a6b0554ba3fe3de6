"""What a peer's process says where it cannot run."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from gradgate.parity.bench.workloads import WORKLOADS
from gradgate.parity.peers.lora import __main__ as lora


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


def test_a_lora_peer_names_the_packages_that_it_lacks(monkeypatch):
    monkeypatch.setattr(lora, "find_spec", lambda name: name not in ("unsloth", "bitsandbytes"))
    answer = lora.answer(WORKLOADS["qwen3-4b-qlora"].peer_spec() | {"peer": "unsloth"})
    assert answer == {"error": "It lacks unsloth, bitsandbytes; install the `lora-peers` extra."}


def test_a_lora_peer_runs_offline_and_answers_a_failure_with_its_cause(monkeypatch, capsys):
    def fail(spec):
        print("A banner")
        raise RuntimeError(f"HF_HUB_OFFLINE is {os.environ['HF_HUB_OFFLINE']}.\nSome advice.")

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(lora, "answer", fail)
    lora.main({"B": 1, "T": 128})
    assert json.loads(capsys.readouterr().out) == {"error": "RuntimeError: HF_HUB_OFFLINE is 1."}


@pytest.mark.parametrize(("T", "setting"), [(128, "1"), (2048, None)])
def test_unsloth_gets_its_graphs_where_the_host_would_hold_it_up(monkeypatch, capsys, T, setting):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(lora, "answer", lambda _: [os.environ.get("UNSLOTH_BLOCK_CUDAGRAPHS")])
    lora.main({"B": 1, "T": T})
    assert json.loads(capsys.readouterr().out) == [setting]
