"""The benchmark's rules, on an emulator that poses as a GPU. No time is asserted."""

import io
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.delta_rule import DeltaHeads
from gradgate.gpu.runtimes import open_runtime
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.bench import timing
from gradgate.parity.bench.decoding import DecodeWorkload, Prompts, PromptWorkload
from gradgate.parity.bench.floors import work_of
from gradgate.parity.bench.peer_table import PEERS
from gradgate.parity.bench.run import Benchmark, BenchReport, Measurement
from gradgate.parity.bench.tables import print_report
from gradgate.parity.bench.workloads import WORKLOADS, ModelWorkload, OpWorkload
from gradgate.parity.gate.cases import CASES, QWEN3_QLORA, RAGGED
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.ops.attention import AttentionCase
from gradgate.parity.ops.delta_rule import DeltaCase
from gradgate.parity.ops.wkv import WkvCase

CONFIG = replace(RAGGED, width=64, attention_blocks=1)
TINY = [
    ModelWorkload(LargeCase("model", CONFIG, B=1, T=5), steps=1, whole=True, peers=("pytorch",)),
    OpWorkload(WkvCase("wkv", B=1, T=20), steps=1, peers=("pytorch", "fla")),
    OpWorkload(AttentionCase("moba", B=1, T=20, chunk=4, top_k=1), steps=1, peers=("flash-moba",)),
    ModelWorkload(
        LargeCase("qlora", QWEN3_QLORA, B=1, T=5, recompute=True),
        steps=1,
        peers=("unsloth", "unsloth-fp8"),
    ),
]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr("gradgate.parity.bench.run.CASES", {"adamw": CASES["adamw"]})
    monkeypatch.setattr(timing, "measure_ceilings", lambda *_: timing.Ceilings(1e9, 1e9))

    def run(runtime, peers=()):
        runtime.name, runtime.time_each = "cuda", lambda launches: [1.0] * len(launches)
        console = Console(file=io.StringIO(), width=120)
        report = Benchmark(runtime, console, peers, profile=True).run(TINY, None)
        print_report(console, report)
        return json.loads(json.dumps(report.as_json())), console.file.getvalue()

    return run


@pytest.mark.slow
def test_each_workload_is_reported_with_its_gate(bench, monkeypatch):
    fits = {"ms": 7.0, "gib": 3.5, "versions": {"torch": "2"}}
    answers = {
        ("pytorch", "model"): fits,
        ("pytorch", "wkv"): {"error": "No memory."},
        ("flash-moba", "moba"): fits | {"ms": 2.0},
        ("unsloth", "qlora"): fits | {"variant": "uncompiled"},
    }
    monkeypatch.setattr(
        "gradgate.parity.bench.run.run_peers", lambda specs: ((job, answers[job]) for job in specs)
    )
    peers = ["pytorch", "flash-moba", "unsloth", "unsloth-fp8"]
    report, shown = bench(open_runtime("emulated"), peers)
    assert [w["name"] for w in report["workloads"]] == ["model", "wkv", "moba", "qlora"]
    peers = [w["peers"] for w in report["workloads"]]
    assert peers == [{"pytorch": 7.0}, {}, {"flash-moba": 2.0}, {"unsloth (uncompiled)": 7.0}]
    first = report["workloads"][0]
    assert first["peer_gib"] == {"pytorch": 3.5}
    assert first["peer_versions"] == {"pytorch": {"torch": "2"}}
    assert first["peer_precisions"] == {"pytorch": "bfloat16"}
    assert report["workloads"][1]["floor_ms"] == 20 * 20 * 64 * 2 * WkvCase.H / 1e6
    assert all(w["floor_ms"] > 0 for w in report["workloads"])
    assert "unsloth (uncompiled)" in shown
    assert report["not_run"] == {"pytorch on wkv": "No memory."}
    assert all(0 < w["gate_error"] < w["gate_bound"] for w in report["workloads"])
    assert report["workloads"][1]["profile"]["phases"] == {"backward": 1, "forward": 1}
    assert "tokens/s" in shown


def test_an_fp8_peer_stands_only_beside_fp8():
    rows = [Measurement("lora", precision, *[1] * 7, None) for precision in ("fast", "fp8")]
    report = BenchReport(None, workloads=rows)
    for peer in "peft", "torchao-rowwise":
        report.add_peer(peer, "lora", {"ms": 1, "gib": 1, "versions": {}})
    assert [row.peer_precisions for row in rows] == [
        {"peft": "bfloat16"},
        {"peft": "bfloat16", "torchao-rowwise": "fp8"},
    ]


def test_the_peak_in_fp8_is_that_of_fp8():
    gate = SimpleNamespace(passed=True, runtime=SimpleNamespace(device="GPU"))
    report = BenchReport(gate, ceilings={"fp8": timing.Ceilings(8e14, 4e12, 13e14)})
    print_report(console := Console(file=io.StringIO(), width=120), report)
    assert "in fp8: 1300 TFLOP/s (800 TFLOP/s in bfloat16), 4.00 TB/s" in console.file.getvalue()


def test_every_peer_has_a_workload():
    assert {peer for w in WORKLOADS.values() for peer in w.peers} == PEERS.keys()


def test_one_failed_check_withholds_all_throughput(bench, plant):
    report, shown = bench(plant("moba", "fmaxf(scores[e],", "fmaxf(-scores[e],"))
    assert (report["passed"], report["workloads"]) == (False, [])
    assert "FAIL fast op moba_select.out" in shown
    assert "tokens/s" not in shown


def test_the_emulator_is_never_timed(emulator):
    with pytest.raises(GradgateError, match="no throughput"):
        Benchmark(emulator, Console(), peers=(), profile=False)


def test_the_workloads_have_their_published_sizes():
    def millions(name):
        return round(
            sum(p.size for p in parameter_table(WORKLOADS[name].case.config).values()) / 1e6
        )

    assert [millions(n) for n in ("rwkvx-small", "rwkv7-0.1b", "rwkv7-1.5b")] == [35, 191, 1531]
    assert (millions("qwen3-0.6b"), millions("qwen3-4b-lora")) == (596, 4022 + 33)
    assert (millions("qwen3.5-4b-lora"), millions("gemma3-4b-lora")) == (4206 + 32, 3880 + 30)
    assert {name: w.case.B * w.case.T for name, w in WORKLOADS.items()} == {
        "rwkvx-small": 512,
        "rwkv7-0.1b": 32_768,
        "rwkv7-0.1b-deterministic": 32_768,
        "rwkv7-0.1b-lean": 32_768,
        "rwkv7-0.1b-long": 32_768,
        "rwkv7-1.5b": 16_384,
        "wkv7-wide": 32_768,
        "wkv7-long": 32_768,
        "moba-64k": 65_536,
        "moba-flash": 131_072,
        "qwen3-0.6b": 16_384,
        "qwen3-4b-qlora-short": 128,
        "qwen3-4b-lora": 8192,
        "qwen3-4b-lora-dropout": 8192,
        "qwen3-4b-qlora": 8192,
        "qwen3-4b-qlora-lean": 8192,
        "attention-2k": 8192,
        "deltanet-2k": 8192,
        "qwen3.5-4b-lora": 8192,
        "gemma3-4b-lora": 8192,
        "qwen3-4b-decode": 1024,
        "qwen3-4b-decode-256": 262_144,
        "rwkv7-1.5b-decode": 1024,
        "rwkv7-1.5b-decode-256": 262_144,
        "qwen3-4b-lora-decode": 1024,
        "qwen3-4b-prompt": 1225,
    }


@pytest.mark.parametrize(
    ("name", "ms"),
    [("qwen3-4b-decode", 1.95), ("rwkv7-1.5b-decode", 0.67), ("qwen3-4b-prompt", 14.1)],
)
def test_the_floors_of_generation(emulator, name, ms):
    work = WORKLOADS[name].work(Program(emulator, "fast"))
    assert work.least_ms(timing.Ceilings(663e12, 4.2e12)) == pytest.approx(ms, rel=0.01)


@pytest.mark.parametrize("kind", [DecodeWorkload, PromptWorkload])
def test_generation_is_gated_and_then_steps(emulator, monkeypatch, kind):
    monkeypatch.setattr("gradgate.parity.bench.decoding.STEPS_AT_ONCE", 1)
    gated = kind(Prompts("tiny", CONFIG, B=2, T=9), steps=1).gate(emulator, "strict")
    assert gated.checks[0].passed and gated.step()


def test_an_ops_backward_never_overlaps_its_forward(emulator, monkeypatch):
    step, order = TINY[1].gate(emulator, "fast").step, []
    monkeypatch.setattr(emulator, "run", lambda launch: order.append(launch.name))
    step()
    assert order == ["wkv_forward", "wkv_backward"]


def test_the_delta_rules_floor_moves_each_of_its_tensors_once_in_each_pass(emulator):
    workload = OpWorkload(DeltaCase("delta", B=1, T=20, H=2, heads=DeltaHeads(32, 2)), steps=1)
    gated = workload.gate(emulator, "fast")
    assert all(check.passed for check in gated.checks)
    inputs, y = 20 * (2 * (32 + 32 + 64) + 4 * (2 + 2)), 20 * 2 * 64
    assert workload.work(gated.program).bytes == 3 * inputs + 2 * y


def test_the_slices_of_the_delta_rules_backward_share_its_tensors(emulator):
    def moved(T):
        program = DeltaCase("delta", B=1, T=T, H=2, heads=DeltaHeads(32, 2)).program(
            emulator, "fast"
        )
        return sum(work_of(x).bytes for x in program.launches if x.name == "delta_rule_gradients")

    assert moved(4 * 64) == 4 * moved(64)
