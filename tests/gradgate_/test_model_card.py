"""A model card says what the run recorded of the exported checkpoint, and nothing private."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import gradgate
from gradgate.formats.native.checks import Stretch, note_audit, read_stretches, write_stretch
from gradgate.version import __version__
from tests.gradgate_.exports import export, random_adapter, trained_on_chats
from tests.gradgate_.models import QWEN3
from tests.gradgate_.runs import metrics
from tests.gradgate_.test_hub import COMMIT, NAME, hub  # noqa: F401

VERSION = f"with gradgate `{__version__}`"


@pytest.fixture
def train(train):
    return lambda *flags: train("--preset", "llama-tiny", *flags)


def card_of(model, adapter=None, **flags):
    shutil.rmtree("out", ignore_errors=True)
    return (export(model, Path("out"), adapter, **flags) / "README.md").read_text()


def checks_in(card):
    return [line[2:] for line in card.partition("## Checks")[2].splitlines() if line[:2] == "- "]


def settings_in(card):
    [block] = (token for token in MarkdownIt().parse(card) if token.type == "fence")
    return tomllib.loads(block.content)


def edit_options(**changes):
    path = Path("run/run.toml")
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | changes))


def edit_metrics(key, by_step):
    rows = [x | ({key: by_step[x["step"]]} if x["step"] in by_step else {}) for x in metrics()]
    Path("run/metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_it_has_the_losses_and_settings_of_the_checkpoint_that_is_exported(train):
    assert train("--steps", 4, "--save-every", 2, "--lr", 0.02).status == 0
    edit_metrics("held_out_loss", {3: 0.5})
    card, row = card_of("run/step-000002.h5"), metrics()[1]
    assert "- Data: 1 local source\n" in card
    assert (
        f"- Step: 2 of 4\n- Training loss of that step: {row['loss']:.4f}\n"
        f"- Held-out loss after it: {row['held_out_loss']:.4f}\n"
        "- The run's lowest held-out loss: 0.5000, after step 3\n"
    ) in card
    assert settings_in(card).items() >= {"lr": 0.02, "seq_len": 16, "preset": "llama-tiny"}.items()
    assert checks_in(card) == [
        f"Steps 1 to 2, {VERSION}: ran on the NumPy oracle itself, with no gate and no audits.",
        "No audit of these steps is recorded as passed.",
    ]


@pytest.mark.parametrize("rank", [0, 2])
def test_the_hub_gets_the_base_and_the_data_sets_by_name(hub, tmp_path, rank):  # noqa: F811
    trained_on_chats(tmp_path, "--model", NAME, "--lora-rank", rank)
    edit_options(data=[f"hf:a/b/en:train@{COMMIT}", "data/mine", f"hf:a/b:test@{COMMIT}"])
    card = card_of("run")
    assert ModelCard(card).data.to_dict() == {
        "base_model": NAME,
        "datasets": ["a/b"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["gradgate"],
    }
    assert f"- Base model: `{NAME}@{COMMIT}`\n" in card
    assert f"- Data: `hf:a/b/en:train@{COMMIT}`, `hf:a/b:test@{COMMIT}`, 1 local source\n" in card


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_nothing_private_is_in_it_and_text_stays_text(cli, qwen3, tmp_path, format):
    trained_on_chats(tmp_path, "--model", qwen3, "--lora-rank", 2, "--system", "secret")
    odd = "x\n```\n# <script>[a](b)</script> | `"
    later = {"add_tokens": [odd, "</think>"], "new_rates": [0.9, 0.95], "new_kind": "a"}
    paths = {"chat_template": "secret.jinja", "reward": "/home/secret/a.py:f"}
    edit_options(**later, **paths, columns="text=secret", data=[f"hf:a/b:`<i>@{COMMIT}"])
    card = card_of("run", format=format)
    assert not [word for word in ("secret", tmp_path.name, "chats.jsonl", "+ 1?") if word in card]
    assert settings_in(card).items() >= later.items()
    assert "base_model" not in ModelCard(card).data.to_dict()
    page = MarkdownIt().render(ModelCard(card).text)
    assert not [tag for tag in ("<script", "<a ", "<i>") if tag in page]


def test_an_adapter_has_its_runs_record_however_it_is_named(cli, qwen3, tmp_path):
    trained_on_chats(tmp_path, "--model", qwen3, "--lora-rank", 2, "--save-every", 1)
    assert "- Step: 3 of 3\n" in (card := card_of("run"))
    assert card_of("run/adapter") == card_of(qwen3, "run") == card
    assert "- Step: 2 of 3\n" in card_of("run", "run/step-000002.h5")
    other = random_adapter(tmp_path / "other", QWEN3, qwen3)
    assert "no record of a training run" in card_of("run", other)


def test_a_checkpoint_takes_no_other_runs_record(train):
    assert train().status == train("--out", "other", "--seed", 1).status == 0
    shutil.copy("other/step-000002.h5", "run")
    card = card_of("run")
    assert (settings_in(card)["seed"], "Training loss" in card) == (1, False)
    assert checks_in(card)[0] == "Steps 1 to 2: no record says whether the gate ran."


def test_a_run_of_version_1_and_a_published_model_have_cards(cli, qwen3):
    card = card_of(Path(__file__).with_name("checkpoints-v1") / "whole")
    assert "- Step: 3 of 6\n- Training loss of that step: " in card
    assert checks_in(card)[0] == "Steps 1 to 3: no record says whether the gate ran."
    assert card_of(qwen3).endswith("in float32.\n\nIt found no record of a training run.\n")


def test_only_the_steps_on_a_gpu_count_as_gated(cli, verse, fake_gpu, monkeypatch):
    monkeypatch.setattr("gradgate.training.loop.Audits", lambda *_: None)
    sizes = {"preset": "llama-tiny", "steps": 3, "batch_size": 1, "seq_len": 8}
    config = gradgate.TrainConfig(data=verse, out="run", backend="cpu", **sizes)
    with gradgate.Trainer(config) as trainer:
        next(trainer)
    assert cli("train", "--resume", "--out", "run", "--backend", "cuda").status == 0
    assert [entry[0] for entry in fake_gpu.log] == ["gate", "engine"]
    assert checks_in(card_of("run"))[:2] == [
        f"Step 1, {VERSION}: ran on the NumPy oracle itself, with no gate and no audits.",
        f"Steps 2 to 3, {VERSION}: ran on `a test card`, after the gate had passed there.",
    ]


def test_audits_count_up_to_the_checkpoint_and_a_failure_until_its_step_is_taken_again(train):
    assert train("--steps", 6, "--save-every", 2).status == 0
    edit_metrics("audit_error", {1: 2e-3, 3: 1e-3, 4: None, 5: 9e-3})
    for step, failed in ((3, False), (5, False), (6, True)):
        note_audit(Path("run"), step, failed)
    assert checks_in(card_of("run/step-000004.h5"))[1:] == [
        "**The audit of step 6 failed.**",
        "Audits passed at 2 steps, the last of them step 3. The largest error was 2.0e-03.",
        "In 1 of those audits, some results could not be judged.",
        "1 audit began and did not pass, or gave no verdict.",
    ]
    write_stretch(Path("run"), Stretch(5, 6, "9", "cpu", None, gated=False))
    first, _ = read_stretches(Path("run"))
    assert (first.unjudged_steps, first.failed_step) == ([3], None)

    aside = Path("run/step-000006.h5").rename("run/step-000006.h5.unaudited")
    assert checks_in(card_of(aside))[0] == "**The run set this checkpoint aside as unaudited.**"
