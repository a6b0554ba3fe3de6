"""LoRA's dropout in a run: it repeats, resumes, follows its adapter, and is off when scoring."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.jobs import Job
from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.lora import Lora
from gradgate.training.batches.dropout import with_dropout_keys
from tests.gradgate_.chats import write_rows
from tests.gradgate_.exports import random_adapter
from tests.gradgate_.models import QWEN3, edit_json
from tests.gradgate_.runs import outcome

SUMS = [{"question": f"{n}+{n}?", "answer": str(2 * n)} for n in range(12)]


@pytest.fixture
def tune(cli, qwen3, tmp_path):
    """Goes on from an adapter that has a dropout of 0.2, and returns the losses."""
    adapter = random_adapter(tmp_path / "start", QWEN3, qwen3, Lora(4, 6, dropout=0.2))
    data = write_rows(tmp_path / "sums.jsonl", *SUMS)
    usual = {"model": qwen3, "adapter": adapter, "data": data, "steps": 3, "batch_size": 12}
    usual |= {"backend": "cpu", "precision": "strict", "lr": 0, "pack": False}
    return lambda **own: [row["loss"] for row in gradgate.train(**usual | own).metrics]


def test_an_adapters_own_dropout_is_used_unless_the_flag_says_otherwise(tune):
    own, off = tune(out="own"), tune(lora_dropout=0, out="off")
    assert own == tune(lora_dropout=0.2)
    assert off == pytest.approx([off[0]] * 3, rel=1e-12)  # every step has all of the examples
    assert len({*np.round([*own, *tune(seed=1), off[0]], 6)}) == 7
    for run, rate in (("own", 0.2), ("off", 0)):
        config = json.loads(Path(run, "adapter/adapter_config.json").read_text())
        assert config["lora_dropout"] == rate

    model = gradgate.load("own", backend="cpu", precision="strict")
    assert model.evaluate(SUMS)["loss"] == pytest.approx(off[0], rel=1e-9)
    ids = np.arange(20)[None]
    assert model.loss_and_grads(ids, ids).loss == pytest.approx(-model.logprobs(ids, ids).mean())


def test_the_masks_do_not_depend_on_the_layout_or_the_back_end(tune):
    losses = pytest.approx(tune(), rel=1e-5)
    assert tune(batch_size=2, accumulation_steps=6) == losses
    assert tune(pack=True, batch_size=4, seq_len=128, backend="emulated") == losses


def test_a_document_has_its_own_keys_wherever_it_stands():
    def keys(ids, positions, step=1):
        return with_dropout_keys(Batch.of(9, ids, positions=positions), 0, step).dropout_keys

    packed = keys([[1, 2, 3, 1, 2, 4]], [[0, 1, 2, 0, 1, 2]])
    assert packed.tolist() == keys([[1, 2, 4], [1, 2, 3]], None)[::-1].reshape(1, -1).tolist()
    assert len({*packed[0], *keys([[1, 2, 3], [2, 1, 3]], None, step=2).ravel()}) == 12


def test_it_resumes_exactly_and_cannot_change_halfway(tune, cli):
    tune(lr=0.01, schedule="constant", out="whole")
    tune(lr=0.01, schedule="constant", steps=1, out="run")
    changed = cli("train", "--resume", "--out", "run", "--lora-dropout", 0.1)
    assert "model lora dropout was 0.2 and is 0.1" in changed.err
    assert not cli("train", "--resume", "--out", "run", "--steps", 3).status
    assert outcome() == outcome("whole")


def test_a_run_of_format_version_1_goes_on_without_its_adapters_dropout(cli):
    """Version 1 ignored `lora_dropout`, so its identity and its run.toml have none."""
    shutil.copytree(Path(__file__).with_name("checkpoints-v1"), ".", dirs_exist_ok=True)
    flags = "train", "--backend", "cpu", "--model", "base", "--data", "sums.jsonl", "--steps", 1
    cli(*flags, "--lora-rank", 2, "--out", "start")
    cli(*flags, "--adapter", "start/adapter", "--out", "run")
    edit_json(Path("start/adapter/adapter_config.json"), lora_dropout=0.3)
    toml = Path("run/run.toml")
    toml.write_text(toml.read_text().replace("lora_dropout = 0.0\n", ""))
    assert not cli("train", "--resume", "--out", "run", "--steps", 2).status
    assert "lora_dropout = 0.0" in toml.read_text()
    assert "was 0.0 and is 0.1" in cli("train", "--resume", "--out=lora", "--lora-dropout=0.1").err


def test_no_dropout_costs_no_launch():
    def ops(dropout, goal):
        config = replace(QWEN3, lora=Lora(dropout=dropout))
        dry = DryRuntime(open_runtime("emulated"))
        engine = KernelEngine(dry, config, no_weights(config), "fast")
        return [call.name for call in engine.record(Job((1, 16), goal)).program.calls]

    assert ops(0.1, "update").count("dropout") == 3 * len(QWEN3.linears)
    assert "dropout" not in ops(0, "update")
    assert ops(0.1, "loss") == ops(0, "loss")
