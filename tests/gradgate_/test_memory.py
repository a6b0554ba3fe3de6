"""`gradgate train` within a memory limit, and on rows of many lengths."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.training.planning.plan import Plan
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import QWEN3, write_model


@pytest.fixture
def card(monkeypatch):
    """The emulator that the runs get."""
    runtime = EmulatedRuntime()
    monkeypatch.setattr("gradgate.gpu.runtimes.open_runtime", lambda *_: runtime)
    return runtime


@pytest.fixture
def tune(cli, card, tmp_path):
    write_model(tmp_path / "qwen3", replace(QWEN3, layers=6))
    write_rows(tmp_path / "chats.jsonl", {"question": "q", "answer": "a" * 30})
    base = "train --backend emulated --model qwen3 --data chats.jsonl --lora-rank 2 --steps 2"
    return lambda flags: cli(*base.split(), *flags.split())


def planned(done):
    gib, layers = re.search(r"Memory ([\d.]+) GiB, with (\d) of 6 layers", done.out).groups()
    return float(gib), int(layers)


@pytest.mark.slow
def test_a_run_keeps_to_its_limit_and_gives_the_same_bits(tune, card):
    refused = tune("--memory-limit 1e-6 --out none")
    least = float(re.search(r"needs ([\d.]+) GiB, more than --memory-limit", refused.err)[1])
    assert (refused.status, card.peak_bytes, Path("none").exists()) == (2, 0, False)
    assert "--batch-size" in refused.err

    assert planned(tune(f"--memory-limit {least} --out least"))[1] > 0
    assert 0.85 * least < card.peak_bytes / 2**30 <= least
    whole, layers = planned(tune("--out whole"))
    assert layers == 0
    assert 0 < planned(tune(f"--memory-limit {0.99 * whole} --out some"))[1] < 6
    adapters = (
        Path(run, "adapter/adapter_model.safetensors") for run in ("least", "whole", "some")
    )
    assert len({path.read_bytes() for path in adapters}) == 1


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "8GB"])
def test_a_limit_is_a_positive_number(train, value):
    done = train("--backend", "emulated", "--memory-limit", value)
    assert (done.status, "--memory-limit" in done.err, done.out) == (2, True, "")


def test_the_cpu_back_end_refuses_a_limit(train, monkeypatch):
    monkeypatch.setattr(Plan, "starting_weights", None)
    done = train("--memory-limit", 8)
    assert (done.status, "the cpu back end cannot keep to it" in done.err) == (2, True)


def test_no_job_is_recorded_or_captured_twice(tune, card, monkeypatch):
    jobs, captures, record = Counter(), [], KernelEngine.record

    def counted(engine, job):
        jobs[job] += engine.runtime is card
        return record(engine, job)

    monkeypatch.setattr(KernelEngine, "record", counted)
    monkeypatch.setattr(card, "capture", lambda launches: captures.append(1) or (lambda: None))
    monkeypatch.setattr("gradgate.training.loop.MOST_NON_FINITE", 99)  # as no kernel runs
    monkeypatch.setattr("gradgate.training.loop.Loop._is_sound", lambda *_: True)
    monkeypatch.setattr("gradgate.gpu.graph.programs.KEPT_PROGRAMS", 4)
    rows = [{"question": "q" * n, "answer": "a" * m} for n in (1, 40, 90) for m in (1, 45, 140)]
    write_rows(Path("chats.jsonl"), *rows)
    write_rows(Path("held.jsonl"), rows[0], {"question": "q", "answer": "a" * 2000})
    flags = "--steps 15 --accumulation-steps 2 --eval-data held.jsonl --eval-every 2 --no-pack"
    done = tune(f"{flags} --out run")
    assert done.status == 0
    assert len({job.shape for job in jobs}) >= 6
    assert max(jobs.values()) == 1
    assert jobs.total() - 2 <= len(captures) <= jobs.total()  # the two audits need no graph
