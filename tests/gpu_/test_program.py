"""Tensors, launch contracts, memory placement and the order of launches."""

from itertools import combinations

import pytest

from gpu.engine import Job, KernelEngine
from gpu.ops.activation import activation_backward, activation_forward
from gpu.ops.matmul import matmul
from gpu.placement import Scratch
from gpu.program import Program
from gpu.schedule import assign_streams, dependencies
from gpu.sources import KERNELS, signatures
from gpu.tensor import FLOAT32, Tensor
from parity.cases import RAGGED, every_variant
from parity.samples import random_weights


def test_views_are_contiguous_or_refused():
    x = Tensor.unplaced((4, 3, 2), FLOAT32)
    assert (x[1:3].shape, x[1:3].offset) == ((2, 3, 2), 24)
    assert (x[-1][1].shape, x[-1][1].offset) == ((2,), 80)
    assert x[2:].reshape(-1, 4).shape == (3, 4)
    for index in (slice(None, None, 2), slice(None, None, -1)):
        with pytest.raises(ValueError, match="contiguous"):
            x[index]
    with pytest.raises(ValueError, match="Cannot view"):
        x.reshape(5, -1)


def test_launchers_enforce_their_contracts(emulator):
    p = Program(emulator, "fast")
    with pytest.raises(TypeError, match=r"needs x as real\*"):
        activation_forward(p, p.empty(8, dtype=FLOAT32), "tanh")
    with pytest.raises(ValueError, match="shape"):
        activation_backward(p, p.empty(8), p.empty(9), "tanh")
    with pytest.raises(ValueError, match="shape"):
        matmul(p, p.empty(2, 3), p.empty(4, 5))
    with pytest.raises(TypeError, match="in place"):
        total = p.empty(2, 2)
        matmul(p, p.empty(2, 3), p.empty(3, 2), add=total, out=total)
    with pytest.raises(TypeError, match="needs C as int"):
        dtable = p.empty(1, dtype=FLOAT32)
        p.launch(p.variant("embedding"), "embedding_clear", 1, 32, dtable=dtable, C=2**31)


def test_the_compile_check_covers_every_kernel_file():
    files = {path.stem for path in KERNELS.glob("*.cu")}
    for fast in (0, 1):
        assert {v.file for v in every_variant() if ("FAST", fast) in v.defines} == files
    for file in files:
        assert len(signatures(file)) == (KERNELS / f"{file}.cu").read_text().count("__global__")


@pytest.fixture
def step(emulator, rng):
    engine = KernelEngine(emulator, RAGGED, random_weights(rng, RAGGED), "fast")
    program = engine.record(Job((2, 50), "update")).program
    Scratch(emulator).place(program)
    return program


def test_memory_is_shared_only_by_temporaries_that_are_not_alive_together(step):
    lives = {}
    for index, launch in enumerate(step.launches):
        for tensor, _ in launch.accesses():
            lives[tensor.buffer] = lives.get(tensor.buffer, (index,))[0], index
    sharing = [(a, b) for a, b in combinations(lives, 2) if a.memory is b.memory]
    assert sharing
    assert all(lives[a][1] < lives[b][0] for a, b in sharing)


def test_streams_order_every_pair_of_launches_that_conflict(step):
    launches, slots = step.launches, assign_streams(step.launches, 4)
    after, tails = [], {}
    for index, slot in enumerate(slots):
        direct = slot.waits_for + ([tails[slot.stream]] if slot.stream in tails else [])
        after.append(set(direct).union(*(after[i] for i in direct)))
        tails[slot.stream] = index

    spans = [[(x.address, x.address + x.nbytes, w) for x, w in a.accesses()] for a in launches]
    free = 0
    for i, j in combinations(range(len(launches)), 2):
        if any(a < d and c < b and (u or w) for a, b, u in spans[i] for c, d, w in spans[j]):
            assert i in after[j]
        free += i not in after[j]
    assert free > len(launches)


def test_readers_do_not_wait_for_each_other_but_a_writer_waits_for_them(emulator):
    p = Program(emulator, "strict")
    x = emulator.zeros((4, 4), FLOAT32)
    matmul(p, x, x)
    matmul(p, x[:2], x)
    activation_forward(p, x[:1], "tanh")
    activation_forward(p, x[1:], "tanh")
    Scratch(emulator).place(p)
    assert dependencies(p.launches) == [set(), set(), {0, 1}, {0, 1}]
