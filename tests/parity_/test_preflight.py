"""The short gate before training."""

from dataclasses import replace

import pytest

from oracle.spec.errors import GradgateError
from parity import preflight
from parity.cases import CASES, RAGGED

CONFIG = replace(RAGGED, width=64, rwkv_blocks=4)


@pytest.fixture
def gate(monkeypatch, tmp_path):
    monkeypatch.setattr(preflight, "cache_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(preflight, "CASES", {"rwkvx-ragged": CASES["adamw"]})

    def ran(runtime, shape=(1, 6)):
        said = []
        preflight.gate_before_training(runtime, CONFIG, "fast", shape, 2, said.append)
        return said[-1] == "The gate passed."

    return ran


def test_it_runs_again_for_another_shape_card_or_source(gate, emulator, monkeypatch):
    assert gate(emulator)
    assert not gate(emulator)
    assert gate(emulator, shape=(2, 1))
    monkeypatch.setattr(emulator, "device", "another card")
    assert gate(emulator)
    monkeypatch.setattr(preflight, "source_digest", lambda: "edited")
    assert gate(emulator)


def test_a_failure_stops_training_and_is_not_remembered(gate, plant):
    runtime = plant("gates", "rate - in(da)", "rate + in(da)")
    for _ in range(2):
        with pytest.raises(GradgateError, match=r"nothing was trained: op gates_backward\.draw_k"):
            gate(runtime)
