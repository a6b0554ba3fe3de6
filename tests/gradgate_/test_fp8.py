"""`--precision fp8` in whole runs."""

import json
from pathlib import Path

import pytest

import gradgate
from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from tests.gradgate_.runs import metrics, outcome

pytestmark = pytest.mark.usefixtures("cli", "verse")

SHORT = {"data": "verse.txt", "batch_size": 1, "seq_len": 6, "held_out_tokens": 0, "steps": 2}


def test_a_run_stays_near_bfloat16_and_resumes_with_its_bits():
    options = SHORT | {"backend": "emulated", "preset": "llama-tiny", "audit_every": 0}
    gradgate.train(out="fast", **options)
    gradgate.train(out="whole", precision="fp8", **options)
    with gradgate.Trainer(gradgate.TrainConfig(out="run", precision="fp8", **options)) as trainer:
        next(iter(trainer))
    gradgate.train(out="run", resume=True)
    assert outcome() == outcome("whole") != outcome("fast")
    for own, fast in zip(metrics(), metrics("fast"), strict=True):
        assert own["loss"] == pytest.approx(fast["loss"], rel=0.01)
        assert own["grad_norm"] == pytest.approx(fast["grad_norm"], rel=0.1)


@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 4}], ids=["full", "lora"])
def test_eval_and_the_library_give_the_runs_own_held_out_loss(cli, adapter):
    gradgate.train(out="base", backend="cpu", preset="llama-tiny", **SHORT)
    Path("held.txt").write_text("A rose")
    loading = {"backend": "emulated", "precision": "fp8"}
    options = SHORT | {"held_out_tokens": None, "eval_data": "held.txt", "steps": 1} | adapter
    gradgate.train(model="base", out="run", audit_every=0, **loading, **options)
    flags = "--backend", "emulated", "--precision", "fp8", "--json"
    said = cli("eval", "--model", "run", "--data", "held.txt", *flags).out
    printed = json.loads(said.splitlines()[-1])
    assert printed == gradgate.load("run", **loading).evaluate("held.txt")
    assert printed["loss"] == pytest.approx(metrics()[-1]["held_out_loss"], abs=1e-5)


def test_the_cpu_refuses_it_before_anything_is_written(train):
    result = train("--precision", "fp8")
    assert result.status == 2 and "the cpu back end has no FP8" in result.err
    assert not Path("run").exists()


def test_so_does_a_gpu_without_fp8(train, monkeypatch):
    monkeypatch.setattr(EmulatedRuntime, "has_fp8", False)
    result = train("--precision", "fp8", "--backend", "emulated")
    assert result.status == 2 and "needs Ada" in result.err
    assert not Path("run").exists()


@pytest.mark.parametrize(("card", "status"), [("A100-80GB", 2), ("4090", 0)])
def test_a_plan_knows_which_gpus_have_it(cli, card, status):
    result = cli("plan", "--preset", "llama-small", "--precision", "fp8", "--card", card)
    assert (result.status, "has no FP8" in result.err) == (status, status == 2)
