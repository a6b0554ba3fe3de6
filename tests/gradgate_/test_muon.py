"""`--optimizer muon` in whole runs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import gradgate
from gradgate.formats.native.checkpoint import read_trained
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.presets import PRESETS
from tests.gradgate_.chats import write_rows
from tests.gradgate_.runs import metrics, outcome

pytestmark = pytest.mark.usefixtures("cli", "verse")

SHORT = {"data": "verse.txt", "batch_size": 1, "seq_len": 6, "held_out_tokens": 0, "steps": 3}


@pytest.mark.parametrize(
    ("backend", "preset"),
    [("cpu", "llama-tiny"), pytest.param("emulated", "rwkvx-tiny", marks=pytest.mark.slow)],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(backend, preset):
    """RWKV starts with matrices of zeros, behind which all gradients are zero."""
    options = SHORT | {"backend": backend, "preset": preset, "optimizer": "muon", "audit_every": 0}
    gradgate.train(out="whole", **options)
    with gradgate.Trainer(gradgate.TrainConfig(out="run", **options)) as trainer:
        next(iter(trainer))
    gradgate.train(out="run", resume=True)
    assert outcome() == outcome("whole")
    assert all(row["applied"] for row in metrics())


def test_the_flag_the_file_and_what_a_run_keeps(train, cli):
    Path("adamw.toml").write_text('optimizer = "adamw"')
    said = train("--preset", "llama-tiny").out
    assert "Muon   98,304 parameters, and AdamW the other 33,088" in said
    train("--config", "adamw.toml", "--preset", "llama-tiny", "--out", "filed")
    train("--optimizer", "adamw", "--preset", "llama-tiny", "--out", "adamw")
    assert outcome("adamw") == outcome("filed")
    assert metrics()[1]["loss"] != metrics("adamw")[1]["loss"]

    moments = read_trained(Path("run/step-000002.h5"))[1].moments
    assert [sum(x.size for x in moments[kind].values()) for kind in "mv"] == [131_392, 33_088]
    refused = cli("train", "--resume", "--out", "run", "--optimizer", "adamw")
    assert 'optimizer was "muon" and is "adamw"' in refused.err
    assert "muon" in train("--optimizer", "sgd", "--out", "other").err


def test_a_run_from_before_the_option_keeps_adamw_whatever_its_preset_has(cli, monkeypatch):
    old = Path(__file__).with_name("checkpoints-v1")
    shutil.copytree(old, ".", dirs_exist_ok=True)
    shutil.copytree("whole", "again", symlinks=True)
    refused = cli("train", "--resume", "--out", "whole", "--optimizer", "muon")
    assert 'optimizer was "adamw" and is "muon"' in refused.err
    assert cli("train", "--resume", "--out", "whole").status == 0

    for name, preset in PRESETS.items():
        changed = replace(preset, settings=replace(preset.settings, optimizer="muon"))
        monkeypatch.setitem(PRESETS, name, changed)
    monkeypatch.setattr(
        "gradgate.training.planning.model_plan.fine_tuning",
        lambda *x: replace(gradgate.training.presets.fine_tuning(*x), optimizer="muon"),
    )
    assert cli("train", "--resume", "--out", "again").status == 0
    assert outcome("again") == outcome("whole")
    gradgate.train(out="new", backend="cpu", **SHORT)
    assert 'optimizer = "muon"' in Path("new/run.toml").read_text()


def test_a_run_toml_that_names_no_optimiser_repeats_its_run_with_adamw():
    gradgate.train(out="run", backend="cpu", preset="llama-tiny", optimizer="adamw", **SHORT)
    toml = Path("run/run.toml")
    toml.write_text(toml.read_text().replace('optimizer = "adamw"\n', ""))
    assert "optimizer" not in toml.read_text()
    gradgate.train(config=toml, out="again")
    assert outcome("again") == outcome("run")


def test_an_adapter_learns_and_leaves_entrenar_no_moments(cli, qwen3):
    write_rows(Path("sums.jsonl"), *({"question": f"{n}?", "answer": "yes"} for n in range(4)))
    flags = "--data", "sums.jsonl", "--backend", "cpu", "--optimizer", "muon", "--steps", 6
    tuning = "--model", qwen3, "--lora-rank", 2, "--lr", 0.03, "--no-train-tokens"
    assert cli("train", *flags, *tuning, "--out", "run").status == 0
    assert metrics()[-1]["loss"] < 0.9 * metrics()[0]["loss"]
    assert "with moments of zero" in cli("export", "--model", "run", "--out", "a.json").out
    assert json.loads(Path("a.json").read_text())["step"] == 0


@pytest.mark.parametrize("gpus", [1, 8])
def test_plan_counts_less_memory_than_for_adamw(cli, gpus):
    def parts(optimizer):
        flags = "--preset", "llama-small", "--card", "H100", "--gpus", gpus, "--json"
        return json.loads(cli("plan", *flags, "--optimizer", optimizer).out)["parts_gib"]

    muon, adamw = parts("muon"), parts("adamw")
    assert muon["optimiser"] < adamw["optimiser"]
    assert sum(muon.values()) < sum(adamw.values())


@pytest.mark.slow
def test_an_audit_finds_a_wrong_step(plant):
    plant("muon", "descend(w, step,", "descend(w, -step,")
    with pytest.raises(GradgateError, match=r"audit of step 1 failed.*muon_update"):
        gradgate.train(out="run", backend="emulated", optimizer="muon", lr=0.1, **SHORT)
