"""`train --sample-prompts`."""

from pathlib import Path

import gradgate
from gradgate.formats.native.public_options import public_options
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.errors import OutOfMemoryError
from tests.gradgate_.chats import messages, write_rows

SAMPLING = "--sample-prompts", "To be, or", "--sample-prompts", "A", "--sample-tokens", 4


def samples(done):
    return [line for line in done.out.splitlines() if "  sample " in line]


def test_samples_change_no_bit_and_may_be_added_when_a_run_resumes(train, cli):
    train("--out", "plain", "--steps", 3, "--schedule", "constant")
    train("--steps", 1, "--schedule", "constant")
    done = cli("train", "--resume", "--out", "run", "--steps", 3, "--eval-every", 1, *SAMPLING)
    plain, sampled = (gradgate.load(run, backend="cpu") for run in ("plain", "run"))
    assert all((weight == sampled.weights()[n]).all() for n, weight in plain.weights().items())
    first, second = sampled.generate(["To be, or", "A"], 4, seed=0)
    assert samples(done)[2:] == [
        f"step 3/3  sample 'To be, or' -> {first.text!r}",
        f"step 3/3  sample 'A' -> {second.text!r}",
    ]
    assert "sample_prompts" not in public_options(Path("run"))


def test_a_run_on_conversations_prints_replies_without_held_out_data(train, cli, qwen3):
    data = write_rows(Path("a.jsonl"), *[{"messages": messages("user", "A", "assistant", "B")}] * 4)
    flags = "--model", qwen3, "--data", data, "--lora-rank", 2, "--system", "S", "--seq-len", 64
    done = train(*flags, "--eval-every", 1, *SAMPLING)
    [reply] = gradgate.load("run", backend="cpu").generate("A", 4, seed=0)
    assert samples(done)[3:] == [f"step 2/2  sample 'A' -> {reply.text!r}"]
    assert len(samples(cli("train", "--resume", "--out", "run", "--steps", 4))) == 4


def test_a_run_goes_on_if_there_is_no_memory_for_samples(train, monkeypatch):
    def decoder(*_):
        raise OutOfMemoryError("No room.")

    monkeypatch.setattr(OracleEngine, "decoder", decoder)
    done = train("--eval-every", 1, *SAMPLING)
    assert (done.status, done.err.count("memory is short")) == (0, 2)
