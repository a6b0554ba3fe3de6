"""`gradgate plan`."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from gradgate.backends import Backend
from gradgate.formats.huggingface.hub import Folder
from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.oracle.spec.errors import BackendUnavailableError
from gradgate.oracle.spec.parameters import parameter_count
from gradgate.parity.bench.workloads import QWEN3_4B
from gradgate.training.planning import dry_run, gpus
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import config_json, edit_json

WIDE = replace(QWEN3_4B, layers=2, ffn_width=200_000)  # 3.5 billion parameters in few launches


@pytest.fixture
def plan(cli, monkeypatch):
    dry_run._model.cache_clear()

    def report(flags, *more):
        with monkeypatch.context() as patch:
            patch.setattr(Backend, "engine", None)
            done = cli("plan", "--json", *flags.split(), *more)
        found = json.loads(done.out)
        assert done.status == (0 if found["fits"] else 1)
        return found

    return report


@pytest.fixture
def wide(qwen3):
    """A large model's folder, without its weights."""
    folder = shutil.copytree(qwen3, qwen3.with_name("wide"))
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text(json.dumps(config_json(WIDE) | {"eos_token_id": 258}))
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        "--model qwen3 --data chats.jsonl --lora-rank 2 --batch-size 2 --recompute",
        "--model qwen3 --data verse.txt --seq-len 64 --batch-size 2",
    ],
)
def test_the_peak_is_within_a_tenth_of_a_real_runs(plan, cli, qwen3, verse, monkeypatch, flags):
    runtime = EmulatedRuntime()
    monkeypatch.setattr("gradgate.gpu.runtimes.open_runtime", lambda *_: runtime)
    write_rows(Path("chats.jsonl"), *[{"question": "q", "answer": "a" * 30}] * 2)
    planned = plan(flags)
    assert (runtime.peak_bytes, Path("runs").exists()) == (0, False)
    assert cli("train", "--backend", "emulated", "--steps", 1, *flags.split()).status == 0
    assert 0.9 * planned["peak_gib"] < runtime.peak_bytes / 2**30 <= planned["peak_gib"]


def test_the_parts_add_up_and_are_what_the_parameters_take(plan, wide):
    found = plan("--model wide --card H200")
    parts, gib = found["parts_gib"], parameter_count(WIDE) / 2**30
    assert (found["fits"], found["changes"], found["largest_batch"]) == (True, [], [1, 2048])
    assert sum(parts.values()) == pytest.approx(found["peak_gib"])
    assert parts["weights"] == pytest.approx((4 + 2) * gib, rel=0.01)
    assert parts["optimiser"] == pytest.approx(3 * 4 * gib, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        (
            "--model wide --card 24 --batch-size 6",
            [
                r"--lora-rank 16 --batch-size \d --accumulation-steps \d",
                "--card RTX PRO 6000|--card A100-80GB",
            ],
        ),
        (
            "--model wide --card 80 --lora-rank 4 --memory-limit 8",
            [r"--memory-limit [\d.]+", r"--seq-len \d+", "--quantize nf4"],
        ),
        (
            "--preset rwkv7-0.1b --card 5.5 --batch-size 1 --seq-len 65536",
            [r"--segment \d+", "--card .*"],
        ),
    ],
)
def test_each_change_that_is_offered_fits(plan, wide, flags, changes):
    found = plan(flags)
    assert not found["fits"]
    for pattern, change in zip(changes, found["changes"], strict=True):
        assert re.fullmatch(pattern, " ".join(change["flags"]))
        changed = plan(flags, *change["flags"])
        assert (changed["fits"], changed["peak_gib"]) == (True, change["peak_gib"])


@pytest.mark.slow
def test_the_words_say_the_same(cli, wide):
    fits, lacks = (cli("plan", "--model", wide, "--card", card) for card in ("h200", "1"))
    assert (fits.status, lacks.status) == (0, 1)
    assert re.search(r"Memory [\d.]+ GiB, with 0 of 2 layers.*It fits, with", fits.out, re.DOTALL)
    assert "which has 0.400 GiB free.\nEach of these fits:\n  --card " in lacks.out


def test_no_weight_of_a_model_on_the_hub_is_fetched(plan, cli, qwen3, monkeypatch):
    fetched = []

    class Repository(Folder):
        def fetch(self, file):
            fetched.append(file)
            return super().fetch(file)

    write_rows(Path("chats.jsonl"), {"question": "q", "answer": "a"})
    flags = "--data chats.jsonl --quantize nf4 --lora-rank 2"
    cli("train", "--backend", "cpu", "--model", qwen3, "--out", "run", *flags.split())
    edit_json(Path("run/adapter/adapter_config.json"), base_model_name_or_path="some/model")
    local = plan(f"--model qwen3 --card 8 {flags}")
    monkeypatch.setattr("gradgate.models.locations.open_repository", lambda _: Repository(qwen3))
    assert plan(f"--model some/model --card 8 {flags}") == local
    assert plan("--model run/adapter --card 8 --data chats.jsonl") == local
    cli("export", "--model", "run", "--out", "a.json")
    assert (
        plan("--model some/model --card 8 --data chats.jsonl --quantize nf4 --adapter a.json")
        == local
    )
    edit_json(qwen3 / "config.json", quantization_config={"load_in_4bit": True})
    assert plan("--model some/model --card 8 --data chats.jsonl --lora-rank 2") == local
    assert "config.json" in fetched
    assert "model.safetensors" not in fetched


@pytest.mark.parametrize(
    ("text", "name", "gib"),
    [
        ("NVIDIA GeForce RTX 4090", "RTX 4090", 23.5),
        ("4090", "RTX 4090", 23.5),
        ("a100 80", "A100-80GB", 79.1),
        ("16GB", "a GPU of 16 GiB", 16),
        ("7.5", "a GPU of 7.5 GiB", 7.5),
    ],
)
def test_a_card_is_a_name_or_a_size(text, name, gib):
    card = gpus.described_gpu(text)
    assert (card.device, card.free_bytes()) == (name, (gib - gpus.CONTEXT_GIB) * 2**30)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Give --card a GPU's name or its GiB. No driver."),
        ("--card A100", "A100-40GB, "),
        ("--card 2080", "not '2080'"),
        ("--card 0", "from 1 to 999 GiB"),
        ("--card 8 --memory-limit 0", "--memory-limit must be"),
        ("--card 8 --model wide --segment 16", "--segment is for RWKV"),
        ("--card 8 --batch-size 0", "--batch-size must be a whole number of at least 1"),
    ],
)
def test_what_cannot_be_planned_is_one_line(cli, wide, monkeypatch, flags, cause):
    def no_gpu(*_):
        raise BackendUnavailableError("No driver.")

    monkeypatch.setattr("gradgate.gpu.runtimes.open_runtime", no_gpu)
    done = cli("plan", *flags.split())
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
