"""`gradgate train` with transformers, adapters and instruction data."""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import gradgate
from gradgate import TrainConfig
from gradgate.backends import Backend
from gradgate.distributed.coordinator import Coordinator
from gradgate.distributed.ranks import Ranks
from gradgate.formats.long_array import LongArray
from gradgate.formats.native.checkpoint import read_checkpoint, read_trained
from gradgate.formats.native.run_folder import RunFolder
from gradgate.formats.weights import LazyWeights
from gradgate.models import memory, read_source
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from gradgate.training import loop
from gradgate.training.callbacks import progress_display
from gradgate.training.planning.plan import plan_run
from gradgate.training.saving import saves
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import CHATML, QWEN3, edit_json, random_weights, write_model
from tests.gradgate_.runs import assert_same_steps, metrics

# Row n has a prompt of 22 tokens and n + 2 trained ones.
ROWS = [{"question": f"{n}+{n}", "answer": "a" * (n + 1)} for n in range(5)]
HELD_OUT = [row | {"question": "?"} for row in ROWS]


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", *ROWS)


@pytest.fixture
def tune(cli, qwen3, chats):
    """Into `run`, an example a row. Later flags override these."""
    base = ("train", "--backend", "cpu", "--model", "qwen3", "--out", "run", "--no-pack")
    data = ("--data", chats.name)
    return lambda flags="": cli(*base, *(() if "--data" in flags else data), *flags.split())


@pytest.fixture
def score(cli, chats):
    base = ("eval", "--backend", "cpu", "--json")
    return lambda flags, data=chats: json.loads(cli(*base, data, *flags.split()).out)["loss"]


def adapter(run="run"):
    return load_file(Path(run, "adapter", "adapter_model.safetensors"))


def test_the_documented_command_counts_the_rows_that_are_too_long(cli, tmp_path):
    write_model(tmp_path / "qwen3-4b")
    long = [{"question": "q" * 200, "answer": "a"}] * 2 + [{"question": "q", "answer": "a" * 200}]
    write_rows(tmp_path / "chats.jsonl", *ROWS, *long)
    command = (
        "train --model qwen3-4b --data chats.jsonl --quantize nf4 --epochs 1 --lr 5e-4 "
        "--lora-rank 16 --seq-len 128 --out run --backend cpu"
    )
    done = cli(*command.split())
    assert (done.status, done.err) == (0, "")
    said = "128 tokens to train on in 6 examples; 2 dropped and 1 truncated at --seq-len 128"
    assert done.out.index(said) < done.out.index("step 1/6")
    assert sorted(row["tokens"] for row in metrics()) == [2, 3, 4, 5, 6, 108]
    assert " ".join(metrics()[-1]) == "step loss lr grad_norm tokens tokens_per_s applied"
    assert metrics()[0]["lr"] == pytest.approx(5e-4)
    assert read_source("run").config == replace(QWEN3, lora=Lora(), quantize="nf4")


def test_a_prompt_of_20_and_a_response_of_3_are_dropped_at_16(cli, pth, tmp_path):
    rows = [{"prompt": "p" * length, "completion": "abc"} for length in (20, 4)]
    flags = ("--data", write_rows(tmp_path / "a.jsonl", *rows), "--seq-len", 16, "--out", "run")
    assert "1 dropped and 0 truncated" in cli("train", "--model", pth, *flags).out
    assert [row["tokens"] for row in metrics()] == [4]


@pytest.mark.parametrize("flags", ["--lora-rank 4", "--quantize nf4-double", "--lora-rank 0"])
def test_a_run_learns_its_replies_and_gives_them(tune, cli, score, qwen3, flags):
    # Behind a small frozen norm, no adapter could make the logits large.
    write_model(qwen3, weights=random_weights(QWEN3) | {"model.norm.weight": np.ones(32)})
    tune(f"{flags} --epochs 25 --batch-size 5 --lr 1e-2")
    assert score("--model run") < score("--model qwen3") / 4
    reply = cli("generate", "--model", "run", "--prompt", "2+2", "--temperature", 0).out
    assert set(reply) == {"a", "\n"}


@pytest.mark.parametrize(
    ("flags", "lora"),
    [
        ("", None),
        ("--lora-rank 0", None),
        ("--lora-rank 4", Lora(rank=4)),
        ("--lora-alpha 8", Lora(alpha=8)),
        ("--lora-targets down,q_proj,q", Lora(targets=("q", "down"))),
        ("--rank-stabilized", Lora(rank_stabilized=True)),
        ("--quantize nf4", Lora()),
    ],
)
def test_what_is_trained_and_saved(tune, flags, lora):
    tune(f"{flags} --steps 2")
    saved = read_checkpoint(path := Path("run/step-000002.h5"))
    assert saved.config.lora == lora
    assert (
        {*saved.weights}
        == {*read_trained(path)[1].moments["m"]}
        == {*trainable_table(saved.config)}
    )
    assert Path("run/adapter").exists() == bool(lora)
    assert metrics()[0]["lr"] == pytest.approx(2e-4 if lora else 2e-5)
    before, after = random_weights(QWEN3), read_source("run").weights
    assert {np.array_equal(before[name], after[name]) for name in before} == {bool(lora)}


def test_a_new_adapter_is_pefts_and_leaves_the_model_as_it_was(tune, score):
    for seed, out in ((0, "run"), (0, "same"), (1, "other")):
        tune(f"--lora-rank 16 --lr 0 --batch-size 5 --seed {seed} --out {out}")
    assert metrics()[0]["loss"] == pytest.approx(score("--model qwen3"), rel=1e-6)
    np.testing.assert_equal(adapter(), adapter("same"))
    for name, weight in adapter().items():
        if "lora_B" in name:
            assert not weight.any()
        else:
            assert 0.97 < np.abs(weight).max() * math.sqrt(weight.shape[1]) <= 1
            assert not np.array_equal(weight, adapter("other")[name])


def test_every_save_writes_the_adapter(tune, monkeypatch):
    seen, write = [], saves.write_peft_folder
    monkeypatch.setattr(saves, "write_peft_folder", lambda *a: (write(*a), seen.append(adapter())))
    tune("--lora-rank 2 --save-every 2")
    saved = [dict(read_checkpoint(Path(f"run/step-00000{n}.h5")).weights) for n in (2, 4, 5)]
    np.testing.assert_equal(seen, saved)


@pytest.mark.parametrize("start", ["--adapter run/adapter --lora-rank 4", "--model run"])
def test_an_adapter_is_continued(tune, score, start):
    tune("--lora-rank 4 --lr 1e-2")
    tune(f"{start} --out again --batch-size 5")
    loss = pytest.approx(metrics("again")[0]["loss"], rel=1e-6)
    assert score("--model run") == loss
    assert score("--model qwen3 --adapter run/adapter") == loss
    assert score("--model qwen3") != loss
    assert read_source("again").config.lora == Lora(rank=4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            "--lora-rank 8",
            "--lora-rank differs from the adapter that is being continued, which has",
        ),
        ("--lora-targets k", "which has targets q,v;"),
        ("--lora-rank 0", "does not go with an adapter"),
    ],
)
def test_flags_cannot_change_an_adapter(tune, flags, cause):
    tune("--lora-targets q,v --steps 1")
    assert cause in tune(f"--adapter run --out again {flags}").err


def test_a_run_cannot_hide_an_adapter_behind_its_checkpoints(tune):
    tune("--lora-rank 2")
    assert "run/adapter holds a model" in tune("--out run/adapter").err


def test_a_preset_can_be_pre_trained_and_then_adapted(train, tune, cli):
    train("--preset", "llama-tiny", "--out", "base", "--steps", 80, "--warmup-steps", 5)
    assert metrics("base")[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    flags = ("--prompt", "the cat", "--tokens", 40, "--temperature", 0, "--backend", "cpu")
    recited = cli("generate", "--model", "base", *flags).out  # in a window of 16
    assert recited == "the cat sat on the mat\n" * 2 + "t\n"
    assert tune("--model base --lora-rank 2").status == 0
    assert cli("generate", "--model", "run", "--system", "Be brief.", *flags).status == 0


@pytest.mark.slow
def test_rwkv_learns_conversations_and_then_chats(cli, chats):
    flags = ("--backend", "cpu", "--data", chats, "--out", "run", "--epochs", 25)
    assert cli("train", *flags).status == 0
    assert {row["tokens"] for row in metrics()} == {25}  # each reply with its space and its end
    reply = cli("generate", "--model", "run", "--prompt", "2+2", "--temperature", 0).out
    assert set(reply) == {"a", "\n"}


def test_a_run_keeps_the_template_that_it_was_given(tune, score):
    Path("t.jinja").write_text(
        CHATML.replace("m.role", "m.role | upper").replace("assistant", "ASSISTANT")
    )
    tune("--chat-template t.jinja --lora-rank 2 --lr 0")
    assert score("--model run") == score("--model qwen3 --chat-template t.jinja")
    assert score("--model run") != score("--model qwen3")
    assert score("--model run") == score("--model run/adapter")
    assert score("--model run") == score("--model qwen3 --adapter run")


def test_an_adapter_that_learnt_the_plain_template_chats(tune, cli, qwen3):
    edit_json(qwen3 / "tokenizer_config.json", chat_template=...)
    assert "Chat   the plain template" in tune("--lora-rank 2").out
    flags = ("--prompt", "1+1", "--tokens", 8, "--seed", 0, "--backend", "cpu")
    reply = cli("generate", "--model", "run", "--chat", *flags).out
    assert cli("generate", "--model", "qwen3", "--adapter", "run/adapter", *flags).out == reply
    assert cli("generate", "--model", "qwen3", *flags).out.startswith("1+1")


def test_text_rows_are_examples_only_for_a_published_model(tune, pth, verse):
    write_rows(Path("text.jsonl"), *[{"text": "abcdefghi"}] * 10)
    flags = "--data text.jsonl --seq-len 16 --batch-size 1 --steps 1"
    tune(flags)
    tune(f"{flags} --model {pth} --out rwkv")
    tune(f"{flags} --data {verse} --out plain")
    assert [metrics(out)[0]["tokens"] for out in ("run", "rwkv", "plain")] == [9, 16, 16]


def test_epochs_see_each_example_once_in_the_seeds_order(tune):
    tune("--epochs 2")
    tune("--epochs 2 --seed 1 --out other")
    tune("--epochs 1.1 --batch-size 2 --out short")
    ours, other = ([row["tokens"] for row in metrics(out)] for out in ("run", "other"))
    assert sorted(ours[:5]) == sorted(ours[5:]) == [2, 3, 4, 5, 6]
    assert other != ours != ours[:5] * 2
    assert [row["tokens"] for row in metrics("short")] == [
        sum(ours[part]) for part in np.s_[:2, 2:4, 4:5, 5:7]
    ]


def test_padding_and_accumulation_change_no_result(tune, pth, fake_gpu):
    for number, model in enumerate(("qwen3 --lora-rank 4", pth)):
        common = f"--model {model} --precision strict --lr 1e-3 --epochs 2"
        tune(f"{common} --out a{number} --batch-size 4")
        tune(f"{common} --out b{number} --batch-size 2 --accumulation-steps 2 --backend cuda")
        assert_same_steps(f"b{number}", f"a{number}")
    assert fake_gpu.log == [("gate", (2, 64), 2), ("engine", "cuda", "strict")] * 2


def test_the_kernels_train_an_adapter_as_the_oracle_does(tune):
    flags = "--quantize nf4 --lr 1e-2 --batch-size 2 --accumulation-steps 2 --precision strict"
    write_rows(Path("held.jsonl"), *HELD_OUT)
    tune(f"{flags} --eval-data held.jsonl")
    done = tune(f"{flags} --eval-data held.jsonl --backend emulated --recompute --out kernels")
    assert (done.status, done.err) == (0, "")
    assert_same_steps("kernels", "run", rel=1e-3)


def test_a_transformer_gets_the_usual_optimiser_and_a_short_warm_up(tune, monkeypatch):
    seen, step = [], OracleEngine.step

    def logged(engine, batches, adamw, l2wrap, *others, **options):
        seen.append((replace(adamw, lr=0), l2wrap))
        return step(engine, batches, adamw, l2wrap, *others, **options)

    monkeypatch.setattr(OracleEngine, "step", logged)
    tune("--steps 40 --lr 1e-3")
    assert set(seen) == {(AdamW(0, beta2=0.999, eps=1e-8, weight_decay=0), False)}
    assert [row["lr"] for row in metrics()[:3]] == pytest.approx([1e-5, 5.05e-4, 1e-3])


def test_the_held_out_loss_is_evals(tune, score, train, verse):
    held, text = write_rows(Path("held.jsonl"), *HELD_OUT), Path("held.txt")
    text.write_text(verse.read_text().upper())
    tune("--lora-rank 2 --lr 1e-2 --eval-data held.jsonl --eval-every 3")
    assert [row["step"] for row in metrics() if "held_out_loss" in row] == [3, 5]
    assert metrics()[-1]["held_out_loss"] == pytest.approx(score("--model run", held), rel=1e-6)
    assert "1,380 tokens to train on, 0 held out" in train("--eval-data", text, "--out", "b").out
    loss = score("--model b", text)
    assert metrics("b")[-1]["held_out_loss"] == pytest.approx(loss, rel=1e-6)


def take_steps(plan, path):
    with RunFolder(path) as folder:
        kept, group = saves.Saves(folder, plan, 1), Coordinator(Ranks())
        steps = loop.Loop(plan, group.open("cpu", "fast", False), kept, group)
        with progress_display(kept, plan.settings.steps, log_every=1) as show:
            for row in steps.run(lambda: kept.claim(steps.identity, ""), lambda: False):
                show(row)


def test_a_step_without_targets_changes_nothing_and_is_reported(qwen3, chats, tmp_path, capsys):
    plan = plan_run(TrainConfig(model=qwen3, data=chats, steps=1, weight_decay=1))
    unmarked = replace(plan.data.training.examples, marked=LongArray.of(np.zeros(999, int)))
    masked = replace(plan.data.training, examples=unmarked)
    plan = replace(plan, data=replace(plan.data, training=masked))
    take_steps(plan, run := tmp_path / "run")
    assert capsys.readouterr().err == "Step 1 was skipped: it has no token to train on.\n"
    assert [(row["tokens"], row["applied"]) for row in metrics(run)] == [(0, False)]
    np.testing.assert_equal(gradgate.load(run, backend="cpu").weights(), random_weights(QWEN3))
    state = read_trained(run / "step-000001.h5")[1]
    assert state.updates == 0
    assert not any(
        moment.any() for moment in (*state.moments["m"].values(), *state.moments["v"].values())
    )


def test_each_frozen_weight_is_read_once_and_only_by_the_engine(qwen3, chats, tmp_path):
    plan = plan_run(TrainConfig(model=qwen3, quantize="nf4", data=chats))
    reads, stored = [], plan.source.weights
    weights = LazyWeights({n: lambda n=n: reads.append(n) or stored[n] for n in stored})
    plan = replace(plan, source=replace(plan.source, weights=weights))
    plan.starting_weights()
    assert not reads
    take_steps(plan, tmp_path / "run")
    assert Counter(reads) == Counter(list(parameter_table(QWEN3)))


def test_a_model_too_large_for_the_cpu_is_refused(tune, cli, monkeypatch):
    monkeypatch.setattr(memory, "_memory", lambda: 100_000)
    assert "On the cpu back end this run needs" in tune().err
    assert "use a GPU" in cli("generate", "--model", "qwen3", "--backend", "cpu").err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-rank 0 --quantize nf4", "does not go with a quantised model"),
        ("--lora-rank 0 --lora-alpha 4", "does not go with --lora-alpha"),
        ("--lora-rank -1", "--lora-rank must be a whole number of at least 0"),
        ("--lora-alpha 0", "alpha must be a finite number above 0"),
        ("--lora-targets q,lm_head", "must be one of q, k, v, o, gate, up, down, not 'lm_head'"),
        ("--quantize int8", "'int8' is not one of"),
        ("--adapter nowhere", "The adapter nowhere does not exist"),
        ("--top-k 2", "sparse attention"),
        ("--model model.pth --lora-targets q", "must be one of r, k, v, o, up, down, not 'q'"),
        ("--seq-len 8", "cuts off every reply"),
        ("--data masked.jsonl", "no reply to train on"),
        ("--data bad.jsonl", "bad.jsonl, line 6"),
        ("--eval-data bad.jsonl", "bad.jsonl, line 6"),
        ("--eval-every 2", "--eval-every needs --eval-data"),
        ("--held-out-tokens 5", "give --eval-data"),
        ("--held-out-tokens 5 --eval-data chats.jsonl", "not both"),
        ("--data verse.txt --chat-template verse.txt", "the data is only text"),
        ("--chat-template nowhere", "Cannot read nowhere"),
        ("--epochs 0", "--epochs must be a finite number above 0"),
        ("--model experts", "num_experts"),
        ("--out qwen3", "qwen3 holds a model"),
        ("--out used", "would overwrite used/adapter"),
    ],
)
def test_bad_input_is_found_before_the_model_is_loaded(tune, pth, verse, monkeypatch, flags, cause):
    write_rows(Path("bad.jsonl"), *ROWS, {"question": "?"})
    write_rows(Path("masked.jsonl"), {"messages": [{"role": "user", "content": "?"}]})
    edit_json(write_model(Path("experts")) / "config.json", num_experts=4)
    Path("used/adapter").mkdir(parents=True)
    monkeypatch.setattr(Backend, "engine", None)
    before = set(Path().rglob("*"))
    done = tune(flags)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("flags", ["--lora-rank 4", "--quantize nf4", "--adapter a"])
def test_a_preset_takes_no_adapter(train, flags):
    error = train("--preset", "llama-tiny", *flags.split()).err
    assert error == f"Error: {flags.split()[0]} adapts a trained model, so it needs --model.\n"


def test_all_linear_is_every_projection(tune):
    assert tune("--lora-targets all-linear").status == 0
    assert read_source("run").config.lora == Lora()
