"""`gradgate parity` and `gradgate bench`."""

import json
import sys
from dataclasses import replace

import pytest

from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import trainable_table
from tests.gradgate_.models import QWEN3, random_weights


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "gradgate.gpu.runtimes.cuda", None)


def test_without_a_gpu_the_gate_says_why_and_is_emulated(cli, no_gpu, tmp_path):
    done = cli("parity", "--case", "moba-tied", "--json", "new/report.json")
    assert done.status == 0
    assert done.err.startswith("Using the emulated back end.")
    assert "Gate passed: 2 of 2 cases, emulated" in done.out
    report = json.loads((tmp_path / "new/report.json").read_text())
    assert (report["backend"], report["passed"]) == ("emulated", True)
    assert [case["precision"] for case in report["cases"]] == ["strict", "fast"]
    assert 0 < report["cases"][0]["errors"]["op attention_backward.out.k"] < 1e-5


def test_a_failed_gate_exits_1_and_shows_each_failing_tensor(cli, plant, tmp_path):
    plant("attention", "dv.write(place.in(dqkv, V), place.first, T);", "")
    done = cli("parity", "--backend", "emulated", "--case", "moba-tied", "--json", "report.json")
    assert done.status == 1
    assert "FAIL strict op attention_backward.out.v" in done.out
    case = json.loads((tmp_path / "report.json").read_text())["cases"][0]
    assert case["errors"]["op attention_backward.out.v"] is None
    assert "not finite" in case["failures"][0]


def test_a_case_of_hoppers_kernels_says_where_it_cannot_run(cli, monkeypatch):
    flags = "parity", "--backend", "emulated", "--case", "nf4", "--case", "hopper-products"
    done = cli(*flags, "--precision", "strict")
    assert (done.status, done.out) == (2, "") and "only in fast precision" in done.err
    monkeypatch.setattr(
        "gradgate.parity.gate.variants.has_hopper", lambda backend, architecture: False
    )
    done = cli(*flags)
    assert (done.status, done.out) == (2, "") and "hopper-products checks Hopper's" in done.err


@pytest.mark.slow
def test_a_freshly_trained_model_can_be_gated(cli, train, tmp_path):
    train("--steps", 1, "--lr", 0)  # its output matrices are still zero
    flags = ("--backend", "emulated", "--precision", "strict", "--top-k", 0)
    assert cli("parity", "--model", "run", *flags, "--json", "report.json").status == 0
    (case,) = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert 0 < case["errors"]["moba.0.att.key.weight"] < 1e-3


def test_a_hugging_face_folder_can_be_gated_with_its_adapter(cli, qwen3, tmp_path):
    config = replace(QWEN3, lora=Lora(rank=4, targets=("v", "up")))
    write_adapter(tmp_path / "lora", config, random_weights(config), str(qwen3))
    model = ("--model", qwen3, "--adapter", "lora", "--quantize", "nf4")
    flags = ("--backend", "emulated", "--precision", "strict", "--json", "report.json")
    assert cli("parity", *model, *flags).status == 0
    (case,) = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert all(0 < case["errors"][name] < 1e-3 for name in trainable_table(config))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["parity", "--case", "nothing"], "choose from rwkvx-dense"),
        (["parity", "--backend", "cpu"], "the oracle itself"),
        (["parity", "--backend", "cuda"], "cuda12 or cuda13"),
        (["parity", "--model", "missing.pth"], "missing.pth"),
        (["parity", "--top-k", "1"], "need --model"),
        (["parity", "--quantize", "nf4"], "need --model"),
        (["parity", "--json", "verse.txt/report.json"], "Cannot write"),
        (["bench"], "no throughput"),
        (["bench", "--backend", "emulated"], "no throughput"),
        (["bench", "--workload", "nothing"], "choose from rwkvx-small"),
        (["bench", "--peer", "nobody"], "choose from pytorch, rwkv-lm, "),
    ],
)
def test_what_cannot_run_exits_2_with_one_line(cli, no_gpu, verse, arguments, cause):
    done = cli(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
