"""Tensors, launch contracts, memory placement and the order of launches."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.placement import REST_CALLS, Scratch
from gradgate.gpu.graph.program import Program, flatten
from gradgate.gpu.jobs import Job
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.runtimes.schedule import assign_streams, dependencies
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.parity.gate.cases import QWEN3_QLORA, RAGGED
from gradgate.parity.samples import random_weights
from tests.gpu_.op_programs import OpProgram, record_again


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
        tensors = dict.fromkeys(("ids", "table", "y"))
        p.launch(p.variant("embedding"), "embedding_forward", 1, 32, C=2**31, **tensors)


@pytest.mark.parametrize(
    ("name", "op", "changes", "message"),
    [
        ("attention", "attention_forward", {"N": 80}, "head size"),
        ("attention", "attention_backward", {"lse": (16, 1)}, "shape"),
        ("attention", "attention_backward", {"dy": (16, 64), "y": (16, 64)}, "shape"),
        ("attention", "attention_forward", {"window": -1}, "window of 0 tokens or more"),
        ("moba", "attention_forward", {"window": 4}, "cannot have a window"),
        ("moba", "attention_forward", {"chunk": 0}, "needs their size"),
        ("moba", "moba_select", {"chunk": 18}, "of 18 tokens from a row of 17"),
        ("moba", "moba_select", {"top_k": 0}, "select 0 blocks"),
        ("moba", "moba_select", {"N": 32}, "head size"),
        ("wkv", "wkv_forward", {"span": 48}, "span among"),
        ("wkv", "wkv_backward", {"saved": (1, 1, 64, 64)}, "shape"),
        ("gated-wkv", "gated_wkv_forward", {"v_gate": None}, "both v_first and v_gate"),
        ("gated-wkv", "gated_wkv_forward", {"vectors": (7, 64)}, "shape"),
        ("gated-wkv", "gated_wkv_backward", {"saved": (1, 1, 64, 64)}, "shape"),
        ("norm-shift", "norm_shift_forward", {"vectors": (1, 64)}, "weight and bias"),
        ("norm-shift", "norm_shift_backward", {"stats": (16, 2)}, "shape"),
        ("rms-norm", "rms_norm_backward", {"dweight": (32,)}, "shape"),
        ("rope-table", "rope_table", {"N": 63}, "multiple of 2"),
        ("rotary", "rotary_forward", {"k_norm": None}, "all that is rotated"),
        ("rotary", "rotary_backward", {"raw": None}, "needs `raw`"),
        ("rotary", "rotary_backward", {"dk_norm": None}, "each of the vectors"),
        ("swiglu", "swiglu_forward", {"gate_up": (17, 129)}, "multiple of 2"),
        ("cross-entropy", "cross_entropy", {"logits": (17, 70)}, "padded to 70"),
        ("cross-entropy", "cross_entropy", {"logits": (17, 65_536)}, "padded to 65536"),
        ("cross-entropy", "cross_entropy", {"loss_scales": (1,)}, "shape"),
        ("cross-entropy", "cross_entropy", {"token_weights": (1,)}, "shape"),
        ("nf4", "nf4_encode", {"values": (8,)}, "shape"),
        ("nf4", "nf4_decode", {"values": (8,)}, "shape"),
        ("nf4", "nf4_decode", {"out": (1, 1025)}, "whole runs of 8"),
        ("nf4-matmul", "nf4_matmul", {"scales": (64, 2)}, "shape"),
        ("nf4-matmul", "nf4_matmul", {"add": (16, 64)}, "shape"),
        ("matmul-swiglu", "matmul_swiglu_forward", {"lora_w": None}, "both of an adapter's"),
        ("matmul-swiglu", "matmul_swiglu_forward", {"lora_x": (17, 4), "lora_w": (128, 4)}, "of 8"),
        ("matmul-swiglu", "matmul_swiglu_backward", {"gate_up": (17, 64)}, "shape"),
        ("adamw", "adamw_decide", {"verdict": (1,)}, "shape"),
        ("adamw", "adamw_update", {"groups": (17, 1)}, "shape"),
        ("adamw", "adamw_update", {"rounded": None}, "rounded copy"),
    ],
)
def test_what_a_kernel_would_get_wrong_is_refused(emulator, name, op, changes, message):
    """A call that is in order, but for `changes`. A tuple there is a tensor's new shape."""
    p = OpProgram(name, emulator, "fast", B=1, T=17, C=64).p
    call = next(call for call in p.calls if call.name == op)
    given = flatten(call.arguments)
    changes = {
        n: p.empty(*x, dtype=given[n].dtype) if isinstance(x, tuple) else x
        for n, x in changes.items()
    }
    with pytest.raises(ValueError, match=message):
        record_again(p, call, changes)


@pytest.fixture(params=[REST_CALLS, 0])
def step(emulator, rng, request):
    engine = KernelEngine(emulator, RAGGED, random_weights(rng, RAGGED), "fast")
    program = engine.record(Job((2, 50), "update")).program
    Scratch(emulator, request.param).place(program)
    return program


def lives_of(program):
    """Of the temporaries: their first and last calls."""
    first = {buffer: i for i, call in enumerate(program.calls) for buffer in call.fresh}
    return {
        tensor.buffer: (first[tensor.buffer], index)
        for index, call in enumerate(program.calls)
        for launch in call.launches
        for tensor, _ in launch.accesses()
        if tensor.buffer in first
    }


def test_memory_is_shared_only_by_temporaries_that_are_not_alive_together(step):
    lives = lives_of(step)
    sharing = [
        (a, b)
        for a, b in combinations(lives, 2)
        if -b.nbytes < b.memory.address - a.memory.address < a.nbytes
    ]
    assert sharing
    assert all(lives[a][1] < lives[b][0] for a, b in sharing)
    assert all(buffer.memory.address % 256 == 0 for buffer in lives)


@pytest.mark.parametrize("recompute", [False, True])
def test_large_temporaries_take_little_more_than_is_alive_at_once(emulator, rng, recompute):
    config = replace(QWEN3_QLORA, layers=4, vocab_size=1000)
    engine = KernelEngine(
        emulator, config, random_weights(rng, config), "fast", recompute=recompute
    )
    program = engine.record(Job((4096, 2048), "update")).program
    taken, alive = Scratch(emulator).bytes_for(program), np.zeros(len(program.calls))
    for buffer, (first, last) in lives_of(program).items():
        alive[first : last + 1] += buffer.nbytes
    assert alive.max() <= taken < 1.1 * alive.max()


def test_temporaries_that_could_share_bytes_lie_apart_where_there_is_room(emulator):
    p, x = Program(emulator, "strict"), emulator.zeros((64, 64), FLOAT32)
    matmul(p, x, x)
    for _ in range(4):
        matmul(p, x, x, out=emulator.zeros(x.shape, FLOAT32))
    for rows in (24, 32):
        matmul(p, x[:rows], x)
    scratch = Scratch(emulator, rest_calls=0)
    scratch.place(p)
    assert scratch.memory.nbytes == x.nbytes
    assert dependencies(p.launches)[-2:] == [{0}, {0}]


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
