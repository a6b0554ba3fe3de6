"""How WKV's blocks are launched: their shared memory, and the pieces of a row."""

import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import spans
from gradgate.gpu.ops.spans import SPANS, longest_span
from gradgate.gpu.runtimes.architectures import LEAST_SHARED_BYTES
from gradgate.gpu.runtimes.emulated import EmulationError
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.ops.gated_wkv import GatesCase
from gradgate.parity.ops.wkv import WkvCase
from tests.parity_.trials import misses, simplest

pytestmark = pytest.mark.parametrize("precision", PRECISIONS)
each_op = pytest.mark.parametrize("case", [WkvCase, GatesCase])


@each_op
@pytest.mark.parametrize("span", SPANS)
def test_the_shared_memory_suffices(emulator, monkeypatch, case, span, precision):
    """The emulator stops a kernel that gets less than its layout, and holds any span."""
    monkeypatch.setattr(emulator, "shared_limit", 1 << 20)
    assert (
        Replayed(case("spans", B=1, T=span + 1, span=span)).run(emulator, precision).failures == []
    )


@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize(
    "short", ["wkv_forward_summarize", "wkv_forward", "wkv_backward", "gated_wkv_backward"]
)
def test_no_shared_memory_is_to_spare(emulator, monkeypatch, short, span, precision):
    needed, case = spans._shared_bytes, GatesCase if "gated" in short else WkvCase

    def less(p, span, kernel):
        return needed(p, span, kernel) - 16 * (kernel == short)

    monkeypatch.setattr(emulator, "shared_limit", 1 << 20)
    monkeypatch.setattr(spans, "_shared_bytes", less)
    with pytest.raises(EmulationError, match=f"{short}: .*shared memory"):
        Replayed(case("spans", B=1, T=span + 1, span=span)).run(emulator, precision)


@each_op
def test_a_card_with_99_kb_gets_a_span_that_runs(runtime, monkeypatch, case, precision):
    monkeypatch.setattr(runtime, "shared_limit", LEAST_SHARED_BYTES)
    small = case("spans", B=1, T=37)
    p = small.program(runtime, precision)
    assert longest_span(p) == {"strict": 16, "fast": 32}[precision]
    assert max(x.shared_bytes for x in p.launches) + spans.VECTOR_BYTES <= LEAST_SHARED_BYTES
    assert Replayed(small).run(runtime, precision).failures == []


@pytest.mark.parametrize("subject", ["wkv", "gated-wkv"])
def test_a_fuzzed_case_replays_on_a_smaller_card(emulator, monkeypatch, subject, precision):
    monkeypatch.setattr(emulator, "shared_limit", LEAST_SHARED_BYTES)
    assert longest_span(Program(emulator, precision)) < SPANS[-1]
    assert misses(emulator, simplest(subject, precision, span=SPANS[-1])) == []


@pytest.mark.parametrize(
    ("H", "T", "grids"),
    [(12, 400, [12]), (5, 400, [5, 10]), (1, 400, [8, 9]), (1, 33, [2, 3]), (1, 16, [1])],
)
def test_rows_are_cut_only_to_fill_the_gpu(emulator, monkeypatch, H, T, grids, precision):
    monkeypatch.setattr(emulator, "processors", 12)
    (p,) = WkvCase("spans", B=1, T=T, H=H, span=16).programs(emulator, precision)
    assert [[launch.grid[0] for launch in call.launches] for call in p.calls] == [grids, grids]
