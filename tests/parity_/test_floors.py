"""What the benchmark counts as a launch's least work."""

import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.activation import activation_backward
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.hopper_matmul import NO_ADAPTER, matmul_swiglu_backward, matmul_swiglu_forward
from gradgate.gpu.sources import KERNELS, signatures
from gradgate.parity.bench.floors import IN_PART, IN_PLACE, Ceilings, Work, work_of
from gradgate.parity.gate.variants import forced
from gradgate.parity.ops.attention import AttentionCase


def test_the_tensors_that_count_twice_or_not_at_all_exist():
    kernels = {k: x for file in KERNELS.glob("*.cu") for k, x in signatures(file.stem).items()}
    for kernel, names in IN_PLACE.items():
        assert set(names) <= {x.name for x in kernels[kernel] if x.pointer and not x.const}
    for kernel, names in IN_PART.items():
        assert set(names) <= {x.name for x in kernels[kernel]}


def test_a_tensor_in_place_moves_twice(emulator):
    p = Program(emulator, "fast")
    activation_backward(p, p.empty(5, 8), p.empty(5, 8), "tanh")
    assert work_of(p.launches[0]) == Work(bytes=3 * 5 * 8 * 2)


def test_only_the_backward_epilogue_reads_gate_up(emulator):
    p = Program(emulator, "fast")
    a, gate_up, y = 5 * 8, 5 * 32, 5 * 16
    widened = matmul_swiglu_forward(p, p.empty(5, 8), p.empty(32, 8), NO_ADAPTER)
    matmul_swiglu_backward(p, p.empty(5, 8), p.empty(8, 16), NO_ADAPTER, widened.gate_up)
    assert [work_of(launch) for launch in p.launches] == [
        Work(2 * 5 * 32 * 8, 2 * (a + 32 * 8 + gate_up + y)),
        Work(2 * 5 * 16 * 8, 2 * (a + 8 * 16 + 2 * gate_up + y)),
    ]


@pytest.mark.parametrize(
    ("mask", "pairs"), [({}, 55), ({"top_k": 1}, 10 + 10 + 3 + 6 * 4), ({"window": 4}, 6 + 7 * 4)]
)
def test_attention_counts_six_matmuls_over_the_visible_pairs(emulator, mask, pairs):
    case = AttentionCase("attention", B=3, T=10, H=2, chunk=4, **mask)
    flops = sum(work_of(launch).flops for launch in case.program(emulator, "fast").launches)
    assert flops == 6 * 2 * pairs * 3 * 2 * 64


@pytest.mark.parametrize("N", [128, 256])
def test_hoppers_attention_counts_the_same(emulator, N):
    case = AttentionCase("attention", B=1, T=10, heads=Heads(N), window=4)
    with forced(emulator, hopper=True):
        launches = case.program(emulator, "fast").launches
    assert [work_of(launch).flops for launch in launches] == [2 * 2 * (6 + 7 * 4) * N] * 3


def test_hoppers_moba_counts_the_same_in_any_groups_of_heads(emulator, monkeypatch):
    def flops(hopper):
        with forced(emulator, hopper):
            case = AttentionCase("moba", B=2, T=200, H=5, chunk=64, top_k=1)
            return sum(work_of(x).flops for x in case.program(emulator, "fast").launches)

    monkeypatch.setattr("gradgate.gpu.ops.attention.PARTS_BYTES", 0)
    assert flops(hopper=True) == pytest.approx(flops(hopper=False))


def test_the_slower_of_arithmetic_and_memory_is_the_floor():
    assert [Work(8, size).least_ms(Ceilings(4, 1)) for size in (1, 3)] == [2000, 3000]
