"""Audits in a run: when they happen, what they leave, and how a failed one ends it."""

from pathlib import Path

import pytest

import gradgate
from gradgate.cli import main
from gradgate.formats.native.checks import read_stretches
from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.gpu.sources import Variant
from gradgate.parity.audit.step import Audit
from gradgate.training import audits
from tests.gradgate_.runs import metrics, outcome


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)


def train(out="run", **options):
    sizes = {"preset": "llama-tiny", "batch_size": 1, "seq_len": 4, "held_out_tokens": 0}
    return gradgate.train(data="text.txt", out=out, backend="emulated", **sizes | options)


def audited(folder="run"):
    return [row["step"] for row in metrics(folder) if "audit_error" in row]


def from_step(plant, step):
    """From that step on, AdamW's bias correction is as at the first."""
    old = "pow(settings[BETA2], double(*updates))"
    plant("adamw", old, f"pow(settings[BETA2], *updates < {step} ? double(*updates) : 1.)")


def test_audits_change_no_bit_and_the_run_says_what_they_checked(capsys):
    seen = []
    run = train(steps=7, audit_every=3, accumulation_steps=2, callbacks=[seen.append])
    assert "Audits 4 steps matched the oracle" in capsys.readouterr().out
    train("plain", steps=7, audit_every=0, accumulation_steps=2)
    assert (audited(), audited("plain")) == ([1, 3, 6, 7], [1])
    assert all(0 < row["audit_error"] < 0.05 for row in metrics() if "audit_error" in row)
    assert seen == run.metrics
    card = (run.model.export("out") / "README.md").read_text()
    assert "ran on emulated kernels, which are not gated before training.\n" in card
    assert "- Audits passed at 4 steps, the last of them step 7." in card
    assert outcome() == outcome("plain")


def test_by_default_the_clock_decides_besides_the_first_and_the_last_step(monkeypatch):
    monkeypatch.setattr(audits, "SHORTEST_GAP_S", 1e9)
    train(steps=4)
    monkeypatch.setattr(audits, "SHORTEST_GAP_S", 0)
    monkeypatch.setattr(audits, "SHARE_OF_TIME", 1e-12)
    train("once", steps=5)
    assert (audited(), audited("once")) == ([1, 4], [1, 2, 5])


def test_the_oracle_has_no_audits(capsys):
    gradgate.train(data="text.txt", out="run", backend="cpu", steps=2, seq_len=4, audit_every=1)
    assert not audited()
    assert "Audits" not in capsys.readouterr().out


def test_a_failed_audit_keeps_the_last_audited_checkpoint_and_a_case(plant, monkeypatch, capsys):
    options = {"steps": 12, "audit_every": 4, "save_every": 1, "keep": 1}
    train("right", **options)
    with monkeypatch.context() as mend:
        mend.setattr(Variant, "source", Variant.source)
        from_step(plant, 6)
        with pytest.raises(gradgate.GradgateError) as failure:
            train(**options)
        assert main(["parity", "--backend", "emulated", "--replay", "run/audit-000008.h5"]) == 1
    assert "The audit of step 8 failed. adamw_update is the first op" in str(failure.value)
    assert "step-000004.h5, from which resume=True goes on" in str(failure.value)
    assert [path.name for path in Path("run").glob("step-*.h5")] == ["step-000004.h5"]
    assert max(Path("run").glob("*.unaudited")).name >= "step-000008.h5.unaudited"
    assert [stretch.failed_step for stretch in read_stretches(Path("run"))] == [8]

    assert main(["parity", "--backend", "emulated", "--replay", "run/audit-000008.h5"]) == 0
    assert "That call is right here" in capsys.readouterr().out
    gradgate.train(out="run", resume=True)
    assert outcome() == outcome("right")


def test_a_fault_in_the_first_step_trains_nothing(plant):
    plant("adamw", "lr * (decay * w + direction)", "lr * (decay * w - direction)")
    with pytest.raises(
        gradgate.GradgateError, match=r"audit of step 1 failed.*no audited checkpoint"
    ):
        train(steps=3, audit_every=0, save_every=1)
    assert [path.name for path in Path("run").glob("*.h5")] == ["audit-000001.h5"]


def test_leaving_early_awaits_the_pending_audit(plant, monkeypatch):
    from_step(plant, 2)
    monkeypatch.setattr("gradgate.parity.audit.step.Audit.is_done", False)
    sizes = {"preset": "llama-tiny", "batch_size": 1, "seq_len": 4, "steps": 9, "audit_every": 3}
    config = gradgate.TrainConfig(data="text.txt", out="run", backend="emulated", **sizes)
    with pytest.raises(gradgate.GradgateError, match="step 3"), gradgate.Trainer(config) as trainer:
        assert [next(trainer)["step"] for _ in range(4)] == [1, 2, 3, 4]
    assert not list(Path("run").glob("step-*.h5"))


def test_the_best_audited_checkpoint_outlasts_a_better_unaudited_one(plant, monkeypatch):
    losses = iter([5, 2, 3, 4, 1, 0.5, 0.4, 0.3])
    monkeypatch.setattr("gradgate.training.loop.mean_loss", lambda _: next(losses))
    from_step(plant, 5)
    with pytest.raises(gradgate.GradgateError, match="step 8 failed"):
        train(steps=8, audit_every=4, save_every=1, keep=1, held_out_tokens=16)
    assert Path("run/best.h5").resolve().name == "step-000002.h5"
    assert Path("run/step-000008.h5.unaudited").exists()


def test_an_audit_that_cannot_finish_loses_no_step(monkeypatch):
    findings = Audit.findings

    def short_of_memory(audit):
        if audit._turn is not None:
            raise MemoryError
        return findings(audit)

    monkeypatch.setattr(Audit, "findings", short_of_memory)
    with pytest.raises(MemoryError):
        train(steps=3)
    assert Path("run/step-000003.h5").exists()


def test_a_checkpoint_from_before_a_resume_is_not_called_audited(plant):
    def leave(metrics):
        if metrics["step"] == 3:
            raise KeyError

    from_step(plant, 2)
    with pytest.raises(KeyError):
        train(steps=9, audit_every=8, callbacks=[leave])
    with pytest.raises(gradgate.GradgateError, match=r"000003\.h5 again, which may have the fault"):
        gradgate.train(out="run", resume=True)


def test_a_kernel_that_makes_nan_is_named_before_the_run_counts_as_diverged(monkeypatch):
    run, broken = EmulatedRuntime.run, []

    def faulty(runtime, launch):
        run(runtime, launch)
        if broken and launch.name == "swiglu_forward":
            runtime.poison(launch.arguments["y"][1])

    monkeypatch.setattr(EmulatedRuntime, "run", faulty)
    with pytest.raises(gradgate.GradgateError, match=r"step 4 failed\. swiglu_forward is"):
        train(steps=9, callbacks=[broken.append])


def test_too_high_a_rate_blames_no_op():
    with pytest.raises(gradgate.GradgateError, match=r"has diverged.*To rule out a kernel"):
        train(steps=9, lr=1e30, warmup_steps=0, audit_every=1)
    [stretch] = read_stretches(Path("run"))
    assert (stretch.failed_step, stretch.unjudged_steps[0]) == (None, 2)


@pytest.mark.slow
def test_the_default_audits_catch_a_fault_that_begins_at_step_500(plant):
    from_step(plant, 500)
    with pytest.raises(gradgate.GradgateError, match=r"audit of step 5\d\d failed. adamw_update"):
        train(steps=520)


def test_a_model_is_checked_on_its_own_data(plant, capsys):
    train(steps=2)
    command = ["parity", "--backend", "emulated", "--model", "run", "--data", "text.txt"]
    assert main([*command, "--seq-len", "20"]) == 0
    assert "strict whole model" in capsys.readouterr().out
    plant("cross_entropy", "top - target_logit + __logf(total)", "top - target_logit")
    assert main([*command, "--seq-len", "20"]) == 1
    assert "cross_entropy is the first op" in capsys.readouterr().out


@pytest.mark.parametrize("size", [0, 100, 3000])
def test_a_damaged_case_is_refused(size, capsys):
    whole = next(Path(__file__).parents[1].glob("parity_/audits-v1/*.h5"))
    Path("case.h5").write_bytes(whole.read_bytes()[:size])
    assert main(["parity", "--backend", "emulated", "--replay", "case.h5"]) == 2
    assert "truncated or damaged" in capsys.readouterr().err
