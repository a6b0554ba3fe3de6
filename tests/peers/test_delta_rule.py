"""A peer's delta rule is timed only if its results are the oracle's."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gradgate.gpu.ops.delta_rule import DeltaHeads
from gradgate.parity.bench.workloads import WORKLOADS

torch = pytest.importorskip("torch")
qwen3_5 = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

from gradgate.parity.peers.delta_rule import timing  # noqa: E402

torch.set_num_threads(1)

REAL = WORKLOADS["deltanet-2k"]
TINY = replace(REAL, case=replace(REAL.case, B=2, T=70, H=4, heads=DeltaHeads(16, 2)), steps=1)


def transformers_rule(q, k, v, g, beta):
    q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
    return qwen3_5.torch_chunk_gated_delta_rule(q, k, v, g, beta)


def wrong_dg(g, **others):
    return transformers_rule(g=1.25 * g - 0.25 * g.detach(), **others)


def nan_in_the_first_row(v, **others):
    return transformers_rule(v=v * torch.tensor([torch.nan, 1]).view(2, 1, 1, 1), **others)


@pytest.fixture
def measure(monkeypatch):
    def measure(kernel, turn=lambda: None):
        package = SimpleNamespace(chunk_gated_delta_rule=kernel)
        monkeypatch.setitem(sys.modules, "flash_qla", package)
        return timing.measure(TINY.peer_spec() | {"peer": "flash-qla"}, torch.device("cpu"), turn)

    return measure


def test_the_faster_of_eager_passes_and_their_graph_counts(measure, monkeypatch):
    answers = [{"ms": 3, "gib": 1}, {"ms": 2, "gib": 5}]
    monkeypatch.setattr(timing, "time_steps", lambda *_: answers.pop(0))
    monkeypatch.setattr(timing, "_captured", lambda passes: passes)
    assert measure(transformers_rule) == {"ms": 2, "gib": 1}


def test_passes_that_cannot_be_captured_are_timed_as_they_are(measure):
    answer = measure(transformers_rule)
    assert (answer.keys(), answer["variant"]) == ({"ms", "variant"}, "eager")


@pytest.mark.parametrize(("kernel", "name"), [(wrong_dg, "dg"), (nan_in_the_first_row, "y")])
def test_a_wrong_kernel_gets_no_turn(measure, kernel, name):
    with pytest.raises(timing.WrongResultError, match=f"Its {name} "):
        measure(kernel, turn=lambda: pytest.fail("It asked for its turn."))
