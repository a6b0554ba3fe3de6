"""The short gate before training."""

from dataclasses import replace

import pytest

from oracle.spec.errors import GradgateError
from parity import preflight
from parity.cases import CASES, LLAMA_QLORA, QWEN2, QWEN3_QLORA, RAGGED

CONFIG = replace(RAGGED, width=64, rwkv_blocks=4)


@pytest.fixture
def gate(monkeypatch, tmp_path):
    monkeypatch.setattr(preflight, "cache_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(preflight, "case_like", lambda config: CASES["adamw"])

    def ran(runtime, shape=(1, 6), config=CONFIG):
        said = []
        preflight.gate_before_training(runtime, config, "fast", shape, 2, said.append)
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


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 17), (3, 22)])
@pytest.mark.parametrize("config", [QWEN2, QWEN3_QLORA, replace(LLAMA_QLORA, layers=5)])
def test_a_transformer_passes_at_any_shape(gate, runtime, config, shape):
    assert gate(runtime, shape, config)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("nf4", "if (ratio > (", "if (ratio < (", "nf4_encode.packed"),
        # Right for each of the 75 tokens, but not for the 100 rows that the head picks from.
        ("embedding", "table + id * C + c));", "table + id % 75 * C + c));", "embedding_forward"),
    ],
)
def test_it_checks_the_loading_and_the_picking_of_rows(gate, plant, file, old, new, named):
    with pytest.raises(GradgateError, match=named):
        gate(plant(file, old, new), (5, 20), LLAMA_QLORA)
