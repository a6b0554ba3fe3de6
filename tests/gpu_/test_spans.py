"""How WKV's blocks are launched: their shared memory, and the counters of their turns."""

from itertools import pairwise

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
@pytest.mark.parametrize("short", ["forward", "backward"])
def test_no_shared_memory_is_to_spare(emulator, monkeypatch, short, span, precision):
    needed = spans._shared_bytes

    def less(p, span, backward):
        return needed(p, span, backward) - 16 * (backward == (short == "backward"))

    monkeypatch.setattr(emulator, "shared_limit", 1 << 20)
    monkeypatch.setattr(spans, "_shared_bytes", less)
    with pytest.raises(EmulationError, match=f"wkv_{short}: .*shared memory"):
        Replayed(WkvCase("spans", B=1, T=1, span=span)).run(emulator, precision)


@each_op
def test_a_card_with_99_kb_gets_a_span_that_runs(runtime, monkeypatch, case, precision):
    monkeypatch.setattr(runtime, "shared_limit", LEAST_SHARED_BYTES)
    small = case("spans", B=1, T=37)
    p = small.program(runtime, precision)
    assert longest_span(p) == {"strict": 16, "fast": 32}[precision]
    assert max(launch.shared_bytes for launch in p.launches) <= LEAST_SHARED_BYTES
    assert Replayed(small).run(runtime, precision).failures == []


@pytest.mark.parametrize("subject", ["wkv", "gated-wkv"])
def test_a_fuzzed_case_replays_on_a_smaller_card(emulator, monkeypatch, subject, precision):
    monkeypatch.setattr(emulator, "shared_limit", LEAST_SHARED_BYTES)
    assert longest_span(Program(emulator, precision)) < SPANS[-1]
    assert misses(emulator, simplest(subject, precision, span=SPANS[-1])) == []


@each_op
def test_every_turn_is_zero_when_a_kernel_starts(runtime, case, precision):
    """A stale turn would let a block run ahead of the one before it."""
    launches = case("spans", B=11, T=1, H=3, span=16).program(runtime, precision).launches
    relays = [(first, x) for first, x in pairwise(launches) if "wkv" in x.name]
    assert len(relays) == 2
    for clearing, relay in relays:
        turns = relay.arguments["semaphores"]
        assert turns.size > spans.CLEARING_THREADS
        runtime.poison(turns)
        runtime.run(clearing)
        assert not runtime.download(turns).any()
