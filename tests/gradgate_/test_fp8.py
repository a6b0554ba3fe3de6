"""`--precision fp8` in whole runs."""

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
