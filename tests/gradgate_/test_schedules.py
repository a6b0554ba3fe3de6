"""The rate's schedules, the optimiser's options, extending a run, and resizing a preset."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate.formats.native.checkpoint import read_trained
from gradgate.models import read_source
from gradgate.oracle.spec.layers import LowRank
from gradgate.training.presets import PRESETS
from tests.gradgate_.chats import write_rows
from tests.gradgate_.runs import files, metrics, outcome

SUMS = [{"question": f"{n}+{n}?", "answer": str(2 * n)} for n in range(30)]


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("", [1, 50.5, 100, 86.82, 55, 23.18, 10]),
        ("--schedule cosine --final-lr 0", [1, 50.5, 100, 85.36, 50, 14.64, 0]),
        ("--schedule linear --final-lr 2e-4", [1, 50.5, 100, 80, 60, 40, 20]),
        ("--schedule constant", [1, 50.5, 100, 100, 100, 100, 100]),
        ("--schedule wsd", [1, 50.5, 100, 100, 100, 55, 10]),
        ("--schedule wsd --decay-steps 3", [1, 50.5, 100, 100, 70, 40, 10]),
        ("--schedule wsd --decay-steps 99", [1, 50.5, 100, 77.5, 55, 32.5, 10]),
    ],
)
def test_the_rates(train, flags, rates):
    assert not train("--steps", 7, "--warmup-steps", 2, "--lr", 1e-3, *flags.split()).status
    assert [1e5 * row["lr"] for row in metrics()] == pytest.approx(rates, abs=0.005)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
@pytest.mark.parametrize("limit", [0, 0.01])
def test_the_betas_and_the_clipping_reach_the_moments(cli, qwen3, verse, backend, limit):
    """After one step, m = (1 − β₁) g and v = (1 − β₂) g², where g is the clipped gradient."""
    sizes = {"steps": 1, "batch_size": 1, "seq_len": 8, "held_out_tokens": 0, "backend": backend}
    run = gradgate.train(model=qwen3, data=verse, betas=(0.5, 0.75), max_grad_norm=limit, **sizes)
    m, v = read_trained(run.folder / "step-000001.h5")[1].moments.values()
    norm = run.metrics[0]["grad_norm"]
    assert norm > 1
    length = np.sqrt(sum(np.sum(np.square(x)) for x in m.values()))
    assert length == pytest.approx(0.5 * (limit or norm), rel=1e-4)
    assert sum(np.sum(x) for x in v.values()) == pytest.approx(
        0.25 * (limit or norm) ** 2, rel=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule step", "'step' is not one of"),
        ("--betas 0.9", "--betas must have 2 values"),
        ("--betas 0.9,1", "Each of --betas must be a finite number below 1"),
        ("--betas 0.9;0.99", "--betas must have 2 values"),
        ("--max-grad-norm nan", "--max-grad-norm must be a finite number"),
        ("--final-lr 0.1", "must be at most --lr, 0.006, not 0.1"),
        ("--final-lr 0 --schedule constant", "leave --final-lr out"),
        ("--decay-steps 5", "--decay-steps is for --schedule wsd"),
        ("--width 100", "not a multiple of 64"),
        ("--preset llama-tiny --width 100", "not a multiple of 16"),
        ("--layers 1", "at least 2 layers"),
        ("--model qwen3 --layers 2", "resize a preset"),
    ],
)
def test_bad_values_get_one_line(train, flags, message):
    refused = train(*flags.split())
    assert (refused.status, refused.out) == (2, "")
    assert message in refused.err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "short", "long"),
    [
        ("--data verse.txt --seq-len 8 --held-out-tokens 0", "--steps 3", "--steps 7"),
        ("--model qwen3 --data sums.jsonl --lora-rank 2", "--epochs 1", "--epochs 3"),
    ],
)
def test_an_extended_run_at_a_constant_rate_has_a_long_ones_bits(
    cli, qwen3, verse, flags, short, long
):
    write_rows(Path("sums.jsonl"), *SUMS)
    common = f"train --backend cpu --schedule constant --batch-size 2 {flags}"
    cli(*f"{common} {long} --out whole".split())
    cli(*f"{common} {short} --out run".split())
    extended = cli(*f"train --resume --out run {long}".split())
    assert (extended.status, extended.err) == (0, "")
    assert "The run is extended from" in extended.out
    assert outcome() == outcome("whole")
    assert "already finished" in cli("train", "--resume", "--out", "run").out


def test_an_extension_takes_the_longer_schedule_and_keeps_the_earlier_end(train, cli):
    train("--steps", 3, "--warmup-steps", 0, "--schedule", "linear", "--lr", 0.01, "--keep", 1)
    assert "rate of 7.00e-03" in cli("train", "--resume", "--out", "run", "--steps", 10).out
    rates = [1e3 * row["lr"] for row in metrics()]
    assert rates == pytest.approx([10, 5.5, 1, 7, 6, 5, 4, 3, 2, 1])
    assert {"step-000003.h5", "step-000010.h5"} <= files().keys()
    cli("export", "--model", "run", "--out", "a.pth")
    assert "the rates of a run of: 3 steps" in Path("a.pth.README.md").read_text()


def test_a_constant_run_can_be_shortened_as_far_as_its_steps_are_not_taken(cli, verse):
    options = {"data": verse, "seq_len": 8, "schedule": "constant", "backend": "cpu", "keep": 1}
    with gradgate.Trainer(gradgate.TrainConfig(steps=10**6, out="run", **options)) as trainer:
        next(trainer), next(trainer)
    assert "steps was 1000000 and is 1" in cli("train", "--resume", "--out=run", "--steps=1").err
    assert "is shortened" in cli("train", "--resume", "--out=run", "--steps=3").out
    gradgate.train(steps=3, out="whole", **options)
    assert outcome() == outcome("whole")
    assert "no run.toml" in cli("train", "--resume", "--out=typo", "--steps=3").err


def test_a_run_of_format_version_1_can_be_extended_but_not_changed(cli):
    shutil.copytree(Path(__file__).with_name("checkpoints-v1"), ".", dirs_exist_ok=True)
    for flags in ("--schedule wsd", "--betas 0.8,0.999", "--max-grad-norm 2", "--final-lr 0"):
        assert "is not the run" in cli("train", "--resume", "--out", "lora", *flags.split()).err
    assert not cli("train", "--resume", "--out", "lora", "--steps", 8).status
    assert len(metrics("lora")) == 8


def test_a_resized_preset_trains_and_resumes(train, cli):
    assert not train("--preset", "llama-tiny", "--width", 48, "--layers", 3).status
    assert not cli("train", "--resume", "--out", "run", "--steps", 3).status
    config = read_source("run").config
    assert (config.width, config.ffn_width, config.layers) == (48, 144, 3)
    assert (config.heads, config.kv_heads, config.head_size) == (3, 3, 16)


def test_resizing_one_preset_nearly_gives_the_next():
    grown = PRESETS["rwkv7-0.1b"].resized(2048, 24)
    assert (grown.config, grown.settings.lr) == (PRESETS["rwkv7-1.5b"].config, 2.9e-4)
    assert all(preset.resized(None, None) == preset for preset in PRESETS.values())
    wide = PRESETS["qwen3-0.6b"].resized(2048, None).config
    assert (wide.heads, wide.kv_heads, wide.ffn_width, wide.layers) == (32, 16, 6144, 28)


@pytest.mark.parametrize(("layers", "attention"), [(2, 1), (4, 1), (7, 1), (12, 3), (18, 3)])
def test_rwkvx_has_every_layer_that_is_asked_for(layers, attention):
    config = PRESETS["rwkvx-small"].resized(1024, layers).config
    assert (config.layer_count, config.attention_blocks) == (layers, attention)
    assert config.low_rank == LowRank.for_width(1024)
